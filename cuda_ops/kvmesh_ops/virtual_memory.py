"""Raw addresses: viewing them as arrays, and asking the kernel to back them. Nothing here holds the GIL."""

import ctypes
import errno
import mmap
import os
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE_BYTES = 2 << 20

_PROT_NONE = 0
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25
# Advice blocks the process's other mmap calls while it runs, so it is given a little at a time.
_STEP_BYTES = 4 * HUGE_PAGE_BYTES

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def view(address: int, shape: Sequence[int], strides: Sequence[int] | None = None) -> NDArray[np.uint8]:
    """Bytes at an address, which the caller keeps valid. Making the view reads none of them."""
    interface = {
        "version": 3,
        "typestr": "|u1",
        "data": (address, False),
        "shape": tuple(shape),
        "strides": strides and tuple(strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def map_shared(fd: int, size_bytes: int) -> int:
    """Map a file. Unlike Python's mmap this keeps no descriptor, through which a fork would keep the memory alive."""
    size_bytes += -size_bytes % mmap.PAGESIZE
    # Huge pages need an aligned address, so take more room than is needed and give back both ends.
    room = _map(0, size_bytes + HUGE_PAGE_BYTES, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    address = room + -room % HUGE_PAGE_BYTES
    unmap(room, address - room)
    unmap(address + size_bytes, room + HUGE_PAGE_BYTES - address)
    try:
        _map(address, size_bytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd)
    except OSError:
        unmap(address, size_bytes)
        raise
    _advise(address, size_bytes, mmap.MADV_DONTFORK)
    _advise(address, size_bytes, mmap.MADV_DONTDUMP)
    _advise(address, size_bytes, mmap.MADV_HUGEPAGE)
    return address


def unmap(address: int, size_bytes: int) -> None:
    _libc.munmap(address, size_bytes)


def populate(address: int, size_bytes: int, *, make_huge: bool = False) -> None:
    """Fault in part of a shared mapping, and leave its contents alone.

    Only the memory's owner should `make_huge`, since the new pages are charged to whoever asks for them.
    """
    end = address + size_bytes
    for start in range(address - address % mmap.PAGESIZE, end, _STEP_BYTES):
        step_bytes = min(_STEP_BYTES, end - start)
        if make_huge:
            for page in range(start, start + step_bytes, HUGE_PAGE_BYTES):
                _advise(page, mmap.PAGESIZE, _MADV_POPULATE_READ)  # the kernel will not collapse a wholly empty one
            _advise(start, step_bytes, _MADV_COLLAPSE)
        # Shared memory is allocated, and mapped for writing, by a read too; and reads fault many pages at a time.
        failure = _advise(start, step_bytes, _MADV_POPULATE_READ)
        if failure == errno.EINVAL:  # Linux before 5.14
            view(start, [step_bytes])[:: mmap.PAGESIZE].max()
        elif failure:
            raise _error(failure, f"cannot get {size_bytes} bytes of memory")


def _map(address: int, size_bytes: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = _libc.mmap(address, size_bytes, protection, flags, fd, 0)
    if mapped == -1:
        raise _error(ctypes.get_errno(), f"cannot map {size_bytes} bytes")
    return mapped


def _advise(address: int, size_bytes: int, advice: int) -> int:
    return ctypes.get_errno() if _libc.madvise(address, size_bytes, advice) else 0


def _error(number: int, what: str) -> OSError:
    return OSError(number, f"{what}: {os.strerror(number)}")
