"""Where a node's Unix sockets are."""

import os
from pathlib import Path

from kvmesh_api.errors import InvalidRequest

GOODBYE = b"goodbye"
"""A client's last words on the companion socket: all its copies have finished."""

_MAX_PATH_BYTES = 107


def default_socket() -> Path:
    """`$KVMESH_SOCKET`, or else a path that is the same for all of this user's processes."""
    if named := os.environ.get("KVMESH_SOCKET"):
        return Path(named)
    directory = Path(f"/tmp/kvmesh-{os.getuid()}")
    if os.path.lexists(directory) and directory.lstat().st_uid != os.getuid():
        raise InvalidRequest(f"{directory} belongs to another user; name a socket of your own with $KVMESH_SOCKET")
    return directory / "node.sock"


def companion_of(socket: Path) -> Path:
    """The socket over which a node hands out its arenas."""
    companion = Path(f"{socket}.mem")
    if (excess := len(os.fsencode(companion)) - _MAX_PATH_BYTES) > 0:
        raise InvalidRequest(f"the socket path {str(socket)!r} is too long for Linux; shorten it by {excess} bytes")
    return companion
