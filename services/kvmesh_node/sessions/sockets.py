"""Claims a node's socket paths, and keeps other users out of them."""

import fcntl
import grp
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.sockets import companion_of


@contextmanager
def claimed_socket(socket: Path, group: str | None) -> Iterator[None]:
    """Remove what a dead node left, and refuse what a live one uses. The lock ends with its process."""
    paths = socket, companion_of(socket)
    with ExitStack() as stack:
        try:
            if not socket.parent.exists():
                socket.parent.mkdir(0o700, parents=True, exist_ok=True)
                _share(socket.parent, group, 0o750)
            lock = os.open(f"{socket}.lock", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in filter(os.path.lexists, paths):
                if not stat.S_ISSOCK(path.lstat().st_mode):
                    raise InvalidRequest(f"{str(path)!r} exists and is not a socket; give another --socket")
                path.unlink()
        except BlockingIOError:
            raise InvalidRequest(f"a node is already running at {str(socket)!r}; give another --socket") from None
        except OSError as error:
            raise InvalidRequest(f"cannot make a socket at {str(socket)!r}: {error}") from None
        for path in paths:
            stack.callback(path.unlink, missing_ok=True)
        yield


@contextmanager
def restricted(socket: Path, group: str | None) -> Iterator[None]:
    """The sockets that are bound inside are never, even for a moment, open to more than their user and `group`."""
    umask = os.umask(0o177)
    try:
        yield
    finally:
        os.umask(umask)
    for path in socket, companion_of(socket):
        _share(path, group, 0o660)


def _share(path: Path, group: str | None, mode: int) -> None:
    if group is None:
        return
    try:
        os.chown(path, -1, int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid)
    except (KeyError, OverflowError, PermissionError):
        raise InvalidRequest(f"--socket-group {group!r} is not a group that this user belongs to") from None
    path.chmod(mode)
