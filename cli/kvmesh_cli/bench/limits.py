"""What the hardware does with no cache in the way."""

import fcntl
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

ROUNDS = 3
_PAGE_BYTES = 4096
_PIECE_BYTES = 4 << 20
_READERS = 8
_STREAMS = 2


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


class Limits:
    """Each method returns the seconds that it takes to move `size_bytes`."""

    def __init__(self, size_bytes: int) -> None:
        # NumPy asks for huge pages, as an arena does. Into small ones, a fast drive can read at under half its speed.
        memory = np.ones(2 * size_bytes + _PAGE_BYTES, np.uint8)
        self._source, self._target = memory[-memory.ctypes.data % _PAGE_BYTES :][: 2 * size_bytes].reshape(2, -1)
        self._pool = ThreadPoolExecutor(_READERS)

    def memcpy_s(self, threads: int = 2) -> float:
        """Each thread has one contiguous share."""
        return self._timed(np.copyto, np.array_split(self._target, threads), np.array_split(self._source, threads))

    def direct_read_s(self, directory: Path) -> float:
        """Parallel reads of a new file, past the page cache where the file system allows."""
        offsets, piece = range(0, len(self._target), _PIECE_BYTES), os.urandom(_PIECE_BYTES)
        with tempfile.TemporaryFile(dir=directory) as file:
            file.writelines(piece for _ in offsets)
            file.flush()
            os.fsync(file)
            with suppress(OSError):
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            buffers = [[self._target[offset : offset + _PIECE_BYTES].data] for offset in offsets]
            return min(self._timed(os.preadv, [file.fileno()] * len(offsets), buffers, offsets) for _ in range(ROUNDS))

    def loopback_s(self) -> float:
        """Two plain TCP streams, with no checksum and no copy into pages."""
        with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as streams:
            ends = [streams.enter_context(socket.create_connection(listener.getsockname())) for _ in range(_STREAMS)]
            ends += [streams.enter_context(listener.accept()[0]) for _ in range(_STREAMS)]
            shares = [*self._source.reshape(_STREAMS, -1), *self._target.reshape(_STREAMS, -1)]
            moves = [socket.socket.sendall] * _STREAMS + [_receive_all] * _STREAMS
            return self._timed(lambda move, end, share: move(end, share.data), moves, ends, shares)

    def _timed(self, work: Callable[..., object], *arguments: Iterable[Any]) -> float:
        return timed(lambda: list(self._pool.map(work, *arguments)))


def _receive_all(stream: socket.socket, rest: Any) -> None:
    while rest:
        rest = rest[stream.recv_into(rest, 0, socket.MSG_WAITALL) :]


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
