"""Where a node's Unix sockets are."""

import os
from contextlib import suppress
from pathlib import Path

from kvmesh_api.errors import InvalidRequest

GOODBYE = b"goodbye"
"""A client's last words on the companion socket: all its copies have finished."""

_MAX_PATH_BYTES = 107


def default_socket() -> Path:
    """`$KVMESH_SOCKET`, or else a path that is the same for all of this user's processes."""
    if named := os.environ.get("KVMESH_SOCKET"):
        return Path(named)
    socket = _own_directory() / "node.sock"
    with suppress(FileNotFoundError):
        check_owner(socket)
    return socket


def check_owner(socket: Path) -> None:
    """Anybody can make the default directory while it does not exist, and would then be handed our KV."""
    if socket.parent == _own_directory() and socket.parent.lstat().st_uid != os.getuid():
        raise InvalidRequest(f"{socket.parent} belongs to another user; name a socket of your own with $KVMESH_SOCKET")


def companion_of(socket: Path) -> Path:
    """The socket over which a node hands out its arenas."""
    companion = Path(f"{socket}.mem")
    if (excess := len(os.fsencode(companion)) - _MAX_PATH_BYTES) > 0:
        raise InvalidRequest(f"the socket path {str(socket)!r} is too long for Linux; shorten it by {excess} bytes")
    return companion


def _own_directory() -> Path:
    return Path(f"/tmp/kvmesh-{os.getuid()}")
