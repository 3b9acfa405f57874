"""`kvmesh certs`."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from cryptography import x509

from kvmesh_api.addresses import join_address, split_address
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.tls import CA_FILE, CERTIFICATE_FILE, IDENTITIES, name_of
from kvmesh_cli.authority import Authority, names_of
from kvmesh_cli.flags import named_path
from kvmesh_serving.logs import printable


def certs(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", parser=named_path, help="Gets the CA, and a directory for each role.")
    ],
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long the certificates last.")] = 365,
    etcd_host: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="An etcd member's name or IP address; repeat it. Also writes DIR/etcd."),
    ] = None,
) -> None:
    """Issue certificates, or renew them under the same CA."""
    is_renewal = (directory / CA_FILE).exists()
    issued = issue_all(directory, days=days, etcd_hosts=etcd_host or ())
    print("Renewed under the existing CA. Running servers need no restart." if is_renewal else "Made a new CA.")
    for path, expiry in issued.items():
        print(f"  {printable(str(path))}  until {expiry:%Y-%m-%d}")
    print("Give each party only its own directory, with --tls. Keep ca.key secret: it is needed only to renew.")


def issue_all(directory: Path, *, days: int = 365, etcd_hosts: Sequence[str] = ()) -> dict[Path, datetime]:
    """Returns each directory that was written, and when its certificate expires."""
    for host in etcd_hosts:
        try:
            split_address(join_address(host, 0))
        except InvalidRequest:
            raise InvalidRequest(f"--etcd-host {host!r} is not a host name or IP address; give no port") from None
    authority = Authority(directory)
    wanted = [(authority, directory / role, [name_of(role)]) for role in IDENTITIES]
    if etcd_hosts := etcd_hosts or _names_in(directory / "etcd" / "server" / CERTIFICATE_FILE):
        # etcd admits every certificate from its CA, so under ours any node could rewrite placement.
        etcd = Authority(directory / "etcd")
        wanted.append((etcd, directory / "etcd" / "server", list(etcd_hosts)))
        wanted.append((etcd, directory / "etcd" / "client", ["etcd-client.kvmesh"]))
    return {path: signer.issue(path, names, days) for signer, path, names in wanted}


def _names_in(certificate: Path) -> list[str]:
    """Whom the last certificate was for, so that a renewal leaves none to expire."""
    try:
        return names_of(x509.load_pem_x509_certificate(certificate.read_bytes())) if certificate.exists() else []
    except ValueError:
        raise InvalidRequest(f"{str(certificate)!r} is not a certificate; give --etcd-host to replace it") from None
