"""Checks of this machine, which need no answer from a server."""

import os
import resource
import socket
import subprocess
import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.sizes import format_size
from kvmesh_api.sockets import companion_of
from kvmesh_api.tls import identities_among, load_credentials
from kvmesh_cli.authority import names_of
from kvmesh_cli.doctor.finding import Finding

_UCX_DEADLINE_S = 60.0
_RENEW_WITHIN = timedelta(days=30)
_RENEW = "run `kvmesh certs DIR` where the CA is, and copy the files over; servers need no restart"


def check_sockets(path: Path) -> Finding:
    for each, kind in ((path, socket.SOCK_STREAM), (companion_of(path), socket.SOCK_SEQPACKET)):
        try:
            with socket.socket(socket.AF_UNIX, kind) as probe:
                probe.settimeout(2)
                probe.connect(str(each))
        except FileNotFoundError:
            fix = "start `kvmesh node`, or set --socket or KVMESH_SOCKET; in a container, mount the whole directory"
            return Finding("sockets", "fail", f"{each} does not exist", fix)
        except PermissionError:
            fix = "run as the node's user, or start the node with --socket-group and join that group"
            return Finding("sockets", "fail", f"user {os.getuid()} may not open {each}", fix)
        except OSError as error:
            fix = "start `kvmesh node` again; it replaces a stale socket"
            return Finding("sockets", "fail", f"nothing accepts connections on {each} ({error})", fix)
    return Finding("sockets", "ok", f"{path} and its companion accept connections")


def check_memlock(arena_bytes: int) -> Finding:
    """This process's limit, which is also that of a node or an engine started the same way."""
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit_bytes == resource.RLIM_INFINITY or limit_bytes >= arena_bytes > 0:
        return Finding("memlock", "ok", "the limit on locked memory covers the host tier")
    detail = f"only {format_size(limit_bytes)} can be locked"
    if not any(Path("/sys/class/infiniband").glob("*")):
        return Finding("memlock", "ok", f"{detail}, but only RDMA needs more, and this machine has none")
    fix = "use `ulimit -l unlimited`, LimitMEMLOCK=infinity in systemd, or the IPC_LOCK capability in a container"
    return Finding("memlock", "warn", f"{detail}, and RDMA must lock the whole host tier", fix)


def check_ucx() -> Finding:
    if not find_spec("nixl_cu12"):
        return Finding("ucx", "warn", "NIXL is not installed, so peers use TCP", "pip install 'kvmesh[ucx]'")
    if reason := _ucx_failure():
        fix = "check the UCX_* variables, or reinstall with pip install --force-reinstall 'kvmesh[ucx]'"
        return Finding("ucx", "fail", f"NIXL is installed, but UCX does not start: {reason}", fix)
    return Finding("ucx", "ok", "NIXL is installed, and UCX starts")


def _ucx_failure() -> str:
    # In a process of its own, because a broken native library can take its process with it.
    command = [sys.executable, "-m", "kvmesh_cli.doctor.ucx_trial"]
    try:
        subprocess.run(command, capture_output=True, check=True, timeout=_UCX_DEADLINE_S)
    except subprocess.TimeoutExpired:
        return f"it hangs for over {_UCX_DEADLINE_S:g} s"
    except subprocess.CalledProcessError as trial:
        return trial.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {trial.returncode}"
    return ""


def check_certificates(directory: Path | None) -> Iterator[Finding]:
    if not directory:
        yield Finding("certificates", "ok", "none given; only links that leave loopback need them")
        return
    try:
        credentials = load_credentials(directory)
    except InvalidRequest as error:
        yield Finding("certificates", "fail", str(error), "give --tls one role's directory, such as DIR/admin")
        return
    chain = x509.load_pem_x509_certificates(credentials.certificate)
    roles = identities_among(names_of(chain[0]))
    issuer = next((ca for ca in x509.load_pem_x509_certificates(credentials.ca) if _signed(chain[-1], ca)), None)
    if not roles:
        yield Finding("certificates", "fail", "tls.crt has no role: it lacks a DNS name like admin.kvmesh", _RENEW)
    elif not issuer:
        yield Finding("certificates", "fail", "tls.crt was not signed by ca.crt", "copy all three files from one place")
    else:
        yield _check_dates([*chain, issuer], f"the {' and '.join(sorted(roles))} certificate")
    if (mode := (directory / "tls.key").stat().st_mode) & 0o007:
        detail = f"any user can read tls.key (mode {mode & 0o777:o})"
        yield Finding("certificates", "warn", detail, f"chmod o-rwx {directory / 'tls.key'}")


def _check_dates(chain: list[x509.Certificate], what: str) -> Finding:
    now = datetime.now(UTC)
    start, end = max(each.not_valid_before_utc for each in chain), min(each.not_valid_after_utc for each in chain)
    if now < start:
        return Finding("certificates", "fail", f"{what} is not valid until {start:%F %R} UTC", "check the clocks")
    if now > end:
        return Finding("certificates", "fail", f"{what} expired on {end:%F}", _RENEW)
    if end - now < _RENEW_WITHIN:
        return Finding("certificates", "warn", f"{what} expires on {end:%F}", _RENEW)
    return Finding("certificates", "ok", f"{what} is valid until {end:%F}")


def _signed(certificate: x509.Certificate, ca: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(ca)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True
