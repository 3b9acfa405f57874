"""What the hardware does with no cache in the way. Each function returns seconds."""

import contextlib
import errno
import mmap
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

ROUNDS = 3
_PIECE_BYTES = 4 << 20
_READERS = 8


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def memcpy_s(size_bytes: int, threads: int) -> float:
    source, target = (np.array_split(np.ones(size_bytes, np.uint8), threads) for _ in range(2))
    return _best_s(threads, np.copyto, target, source)


def direct_read_s(directory: Path, size_bytes: int) -> float:
    """Parallel reads of a new file, past the page cache where the file system allows."""
    offsets = range(0, size_bytes, _PIECE_BYTES)
    memory = mmap.mmap(-1, len(offsets) * _PIECE_BYTES, mmap.MAP_PRIVATE)
    # As an arena does. Into small pages, a fast drive can read at under half of its speed.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    buffer, piece = memoryview(memory), os.urandom(_PIECE_BYTES)
    with tempfile.NamedTemporaryFile(dir=directory) as file:
        for _ in offsets:
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
        with open(file.name, "rb", buffering=0, opener=_open_direct) as reader:
            return _best_s(
                _READERS, lambda at: os.preadv(reader.fileno(), [buffer[at : at + _PIECE_BYTES]], at), offsets
            )


def loopback_s(size_bytes: int) -> float:
    """One plain TCP stream."""
    sent, received = np.ones(size_bytes, np.uint8), np.ones(size_bytes, np.uint8)

    def receive() -> None:
        rest = received.data
        while rest:
            rest = rest[receiver.recv_into(rest, 0, socket.MSG_WAITALL) :]

    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as sender:
        receiver, _ = listener.accept()
        with receiver:
            return _best_s(2, lambda side: side(), [lambda: sender.sendall(sent.data), receive])


def cuda_copy_s(size_bytes: int, source: str, target: str) -> float:
    """One contiguous copy between "cuda" and pinned "cpu" memory."""
    import torch

    def allocate(device: str) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device=device, pin_memory=device == "cpu")

    here, there = allocate(source), allocate(target)

    def copy() -> None:
        there.copy_(here, non_blocking=True)
        torch.cuda.synchronize()

    return min(timed(copy) for _ in range(ROUNDS + 1))


def _best_s(threads: int, work: Callable[..., object], *arguments: Iterable[Any]) -> float:
    with ThreadPoolExecutor(threads) as pool:
        return min(timed(lambda: list(pool.map(work, *arguments))) for _ in range(ROUNDS))


def _open_direct(path: str, flags: int) -> int:
    try:
        return os.open(path, flags | os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.open(path, flags)
