"""The system calls on one locked directory. All of them block, so they run on threads."""

import contextlib
import ctypes
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from kvmesh_api.errors import InvalidRequest
from kvmesh_node.disk.format import VERSION, parse_name

_PUNCH_HOLE_KEEP_SIZE = 3
_MAX_BUFFERS = os.sysconf("SC_IOV_MAX")

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


class Directory:
    """Files are opened through the locked descriptor, so nothing lands in whatever takes the directory's place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._direct = True
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise InvalidRequest(
                    f"the disk directory {str(path)!r} is in use by another node, or given twice; "
                    "give each --disk a directory of its own"
                ) from None
            raise

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        os.close(fd)

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._fd), os.stat(self.path))
        except OSError:
            return False

    def our_files(self) -> dict[str, str]:
        """The title of each, by name."""
        titles = {}
        with os.scandir(self._fd) as entries:
            for entry in entries:
                if (parsed := parse_name(entry.name)) and entry.is_file(follow_symlinks=False):
                    version, titles[entry.name] = parsed
                    self.check_version(version)
        return titles

    def check_version(self, version: int) -> None:
        if version > VERSION:
            raise InvalidRequest(
                f"the disk directory {str(self.path)!r} holds format {version} and this release reads up to "
                f"{VERSION}; upgrade kvmesh, or give --disk another directory"
            )

    @contextlib.contextmanager
    def open(self, name: str, flags: int, *, direct: bool = False) -> Iterator[int]:
        """With `direct`, bypass the page cache where the file system can."""
        flags |= os.O_NOFOLLOW
        fd = None
        if direct and self._direct:
            try:
                fd = os.open(name, flags | os.O_DIRECT, dir_fd=self._fd)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct = False
        if fd is None:
            fd = os.open(name, flags, 0o600, dir_fd=self._fd)
        try:
            yield fd
        finally:
            os.close(fd)

    def read_start(self, name: str, size_bytes: int) -> tuple[bytes, int]:
        """Up to `size_bytes` of a file, and its length."""
        with self.open(name, os.O_RDONLY) as fd:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # no reading ahead into the chunks
            return os.pread(fd, size_bytes, 0), os.fstat(fd).st_size

    def replace(self, name: str, temporary_name: str, data: bytes) -> None:
        with self.open(temporary_name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
            write_all(fd, [memoryview(data)], 0)
            os.fdatasync(fd)
        os.replace(temporary_name, name, src_dir_fd=self._fd, dst_dir_fd=self._fd)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._fd)

    def flush(self, names: set[str]) -> None:
        """Make changes to these files, and all deletions, survive a loss of power."""
        for name in names:
            with contextlib.suppress(FileNotFoundError), self.open(name, os.O_WRONLY) as fd:
                os.fdatasync(fd)
        os.fsync(self._fd)


def write_all(fd: int, buffers: list[memoryview], position: int) -> None:
    while buffers:
        written = os.pwritev(fd, buffers[:_MAX_BUFFERS], position)
        buffers, position = _after(buffers, written), position + written


def read_all(fd: int, buffers: list[memoryview], position: int) -> None:
    while buffers:
        read = os.preadv(fd, buffers[:_MAX_BUFFERS], position)
        if not read:
            raise EOFError("the file is cut short")
        buffers, position = _after(buffers, read), position + read


def punch_hole(fd: int, position: int, size_bytes: int) -> None:
    """Give space back. A file system that cannot gets it when the file is deleted."""
    if _fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, position, size_bytes) and ctypes.get_errno() != errno.EOPNOTSUPP:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _after(buffers: list[memoryview], done_bytes: int) -> list[memoryview]:
    for at, buffer in enumerate(buffers):
        if done_bytes < len(buffer):
            return [buffer[done_bytes:], *buffers[at + 1 :]]
        done_bytes -= len(buffer)
    return []
