"""Roles, and the certificate directories that prove them.

A directory holds ca.crt, tls.crt and tls.key, as a Kubernetes TLS Secret does. A certificate's role is its DNS name,
`<role>.kvmesh`; addresses play no part.
"""

import logging
import os
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from kvmesh_api.errors import InvalidRequest

log = logging.getLogger(__name__)

Identity: TypeAlias = Literal["node", "controller", "gateway", "admin"]
IDENTITIES: tuple[Identity, ...] = get_args(Identity)
CA_FILE, CERTIFICATE_FILE, KEY_FILE = FILES = ("ca.crt", "tls.crt", "tls.key")


@dataclass(frozen=True, eq=False)
class Credentials:
    """A directory's contents at one moment, known to fit together."""

    ca: bytes
    certificate: bytes
    key: bytes = field(repr=False)
    server_context: ssl.SSLContext
    client_context: ssl.SSLContext


_loaded: dict[Path, tuple[object, Credentials]] = {}


def name_of(identity: Identity) -> str:
    return f"{identity}.kvmesh"


def identities_among(names: Iterable[str]) -> set[Identity]:
    """The roles that a certificate's DNS names stand for."""
    given = set(names)
    return {identity for identity in IDENTITIES if name_of(identity) in given}


def load_credentials(directory: Path) -> Credentials:
    """The same object until the files change. While a renewal is half written, the last good ones stay in use."""
    stamp = _stamp(directory)
    last_stamp, credentials = _loaded.get(directory, (None, None))
    if credentials and stamp == last_stamp:
        return credentials
    try:
        fresh = _read(directory)
        if not credentials or _stamp(directory) == stamp:
            credentials = fresh
    except InvalidRequest as error:
        if not credentials:
            raise
        log.warning("keeping the certificate that was loaded before: %s", error)
    _loaded[directory] = stamp, credentials
    return credentials


def _stamp(directory: Path) -> object:
    try:
        return [(stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in (os.stat(directory / name) for name in FILES)]
    except OSError:
        return None


def _read(directory: Path) -> Credentials:
    try:
        ca, certificate, key = ((directory / name).read_bytes() for name in FILES)
        contexts = _context(directory, ssl.PROTOCOL_TLS_SERVER), _context(directory, ssl.PROTOCOL_TLS_CLIENT)
    except OSError as error:
        raise InvalidRequest(
            f"the certificates in {str(directory)!r} cannot be used ({error}); the directory must hold ca.crt, tls.crt "
            "and its unencrypted tls.key, as each DIR/ROLE from `kvmesh certs DIR` does"
        ) from None
    return Credentials(ca, certificate, key, *contexts)


def _context(directory: Path, protocol: "ssl._SSLMethod") -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(directory / CA_FILE)
    # With no password at all, OpenSSL would wait for one on the terminal.
    context.load_cert_chain(directory / CERTIFICATE_FILE, directory / KEY_FILE, password="")
    return context
