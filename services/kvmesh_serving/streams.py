"""Mutual TLS for raw TCP connections."""

import ssl
from pathlib import Path

from kvmesh_api.tls import Identity, identities_among, load_credentials


def ssl_context(tls: Path, *, server: bool) -> ssl.SSLContext:
    """A context that demands a certificate from our CA. Ask for it for each connection, and then call `has_role`."""
    credentials = load_credentials(tls)
    return credentials.server_context if server else credentials.client_context


def has_role(connection: ssl.SSLSocket | ssl.SSLObject, role: Identity) -> bool:
    """Whether the other side of a finished handshake has proved this role."""
    names = (connection.getpeercert() or {}).get("subjectAltName", ())
    return role in identities_among(str(name[1]) for name in names if name[0] == "DNS")
