"""Mooncake Store at its best: contiguous buffers in place of pages, and keys that are made before the clock starts.

As a `server` its memory lies in the engine's own process. In a `pair` another process holds it, and gets cross TCP.
"""

import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mooncake
import numpy as np
from mooncake.store import MooncakeDistributedStore

from benchmarks.compare import measures
from benchmarks.compare.system import MEMORY_BYTES, PEER_MEMORY_BYTES, running
from benchmarks.workload import CHUNK_TOKENS, Geometry

_MASTER_PORT = 23200
_BATCH_BYTES = 256 << 20


class Buffers:
    """One row for each chunk."""

    def __init__(self, geometry: Geometry) -> None:
        shape = (geometry.tokens // CHUNK_TOKENS, geometry.chunk_bytes // 8)
        self.sources = np.random.default_rng(0).integers(1 << 63, size=shape)
        self.targets = np.ones_like(self.sources)

    def wipe(self) -> None:
        self.targets[:] = 0

    def verify(self) -> None:
        assert np.array_equal(self.targets, self.sources), "wrong bytes"


class Engine:
    def __init__(self, store: Any, buffers: Buffers) -> None:
        self._store, self._buffers = store, buffers
        self._chunk_bytes = buffers.sources[0].nbytes
        self._keys = [f"chunk-{i}" for i in range(len(buffers.sources))]

    def store(self, tokens: list[int]) -> None:
        self._transfer(self._store.batch_put_from, self._buffers.sources, 0)

    def lookup(self, tokens: list[int]) -> tuple[int, None]:
        return self._store.batch_is_exist(self._keys[: len(tokens) // CHUNK_TOKENS]).count(1) * CHUNK_TOKENS, None

    def retrieve(self, hit: None) -> None:
        self._transfer(self._store.batch_get_into, self._buffers.targets, self._chunk_bytes)

    def release(self, hit: None) -> None:
        """Its leases only expire."""

    def look_up_many(self, tokens: list[int], count: int) -> None:
        for _ in range(count):
            assert self.lookup(tokens)[0] == len(tokens)

    def _transfer(self, call: Any, rows: Any, success: int) -> None:
        addresses = range(rows.ctypes.data, rows.ctypes.data + rows.nbytes, self._chunk_bytes)
        step = _BATCH_BYTES // self._chunk_bytes
        for i in range(0, len(rows), step):
            keys = self._keys[i : i + step]
            assert call(keys, list(addresses[i : i + step]), [self._chunk_bytes] * len(keys)) == [success] * len(keys)


class Server:
    def __init__(self, store: Any, holds_chunks: bool) -> None:
        self._store, self._holds_chunks = store, holds_chunks
        self._registered: set[Buffers] = set()

    def sharing_client(self) -> "Server":
        other = Server(self._store, holds_chunks=False)
        other._registered = self._registered
        return other

    @contextmanager
    def engine(self, memory: Buffers) -> Iterator[Engine]:
        for rows in () if memory in self._registered else (memory.sources, memory.targets):
            assert self._store.register_buffer(rows.ctypes.data, rows.nbytes) == 0
        self._registered.add(memory)
        yield Engine(self._store, memory)

    def clear_memory(self) -> None:
        if self._holds_chunks:
            self._store.remove_all(True)


class Mooncake:
    transports = ("tcp",)
    memory = Buffers

    @contextmanager
    def server(self) -> Iterator[Server]:
        with _master(), _joined(MEMORY_BYTES) as store:
            yield Server(store, holds_chunks=True)

    @contextmanager
    def pair(self, transport: str) -> Iterator[tuple[Server, Server]]:
        with tempfile.TemporaryDirectory() as directory:
            ready = Path(directory, "ready")
            holder = [sys.executable, "-m", __spec__.name, "hold", ready]
            with _master(), running(holder, ready.exists), _joined(0) as store:
                server = Server(store, holds_chunks=True)
                yield server, server.sharing_client()


@contextmanager
def _master() -> Iterator[None]:
    def listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", _MASTER_PORT)) == 0

    flags = f"""--rpc_address=127.0.0.1 --rpc_port={_MASTER_PORT} --rpc_thread_num=2
        --metrics_host=127.0.0.1 --enable_metric_reporting=false""".split()
    with running([Path(mooncake.__file__).with_name("mooncake_master"), *flags], listening):
        yield


@contextmanager
def _joined(memory_bytes: int) -> Iterator[Any]:
    store = MooncakeDistributedStore()
    assert store.setup("127.0.0.1", "P2PHANDSHAKE", memory_bytes, 16 << 20, "tcp", "", f"127.0.0.1:{_MASTER_PORT}") == 0
    yield store
    store.close()


if __name__ == "__main__":
    if sys.argv[1] == "hold":
        with _joined(PEER_MEMORY_BYTES):
            Path(sys.argv[2]).touch()
            signal.pause()
    else:
        measures.main(Mooncake())  # type: ignore[arg-type]
