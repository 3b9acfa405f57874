"""What the machine can do with nothing in the way. Each is timed between the rounds of what it is compared with."""

import ctypes
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.workload import gbps, seconds

_READ_BYTES = 8 << 20


class Limits:
    """In GB/s, for moving `size_bytes`."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        memory = np.ones(2 * size_bytes + 4096, np.uint8)
        self._source, self._target = memory[-memory.ctypes.data % 4096 :][: 2 * size_bytes].reshape(2, -1)
        self._pool = ThreadPoolExecutor(4)

    def memcpy(self) -> float:
        """Two threads, each with one contiguous half."""
        half = self._size_bytes // 2
        source, target = self._source.ctypes.data, self._target.ctypes.data
        return self._rate(2, lambda i: ctypes.memmove(target + i * half, source + i * half, half))

    def direct_read(self, directory: Path) -> float:
        """Of one file, by one thread or by four, whichever is faster."""
        path = directory / f"limit-{self._size_bytes}"
        if not path.exists():
            path.write_bytes(np.random.default_rng(0).bytes(self._size_bytes))
            os.sync()
        fd = os.open(path, os.O_RDONLY | os.O_DIRECT)

        def read(thread: int, threads: int) -> None:
            for offset in range(thread * _READ_BYTES, self._size_bytes, threads * _READ_BYTES):
                os.preadv(fd, [self._target[offset : offset + _READ_BYTES].data], offset)

        try:
            return max(self._rate(1, lambda i: read(i, 1)), self._rate(4, lambda i: read(i, 4)))
        finally:
            os.close(fd)

    def tcp(self) -> float:
        """Two streams on loopback, with no checksum and no copy into pages."""
        with socket.create_server(("127.0.0.1", 0)) as server:
            senders = [socket.create_connection(server.getsockname()) for _ in range(2)]
            receivers = [server.accept()[0] for _ in range(2)]
        sources, targets = self._source.reshape(2, -1), self._target.reshape(2, -1)

        def move(i: int) -> None:
            if i < 2:
                senders[i].sendall(sources[i].data)
                return
            rest = targets[i - 2].data
            while rest:
                rest = rest[receivers[i - 2].recv_into(rest, 0, socket.MSG_WAITALL) :]

        try:
            return self._rate(4, move)
        finally:
            for stream in senders + receivers:
                stream.close()

    def _rate(self, threads: int, work: Callable[[int], object]) -> float:
        return gbps(self._size_bytes, seconds(lambda: list(self._pool.map(work, range(threads)))))
