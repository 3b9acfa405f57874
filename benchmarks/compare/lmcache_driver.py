"""LMCache in the fastest mode found for it: its multiprocess server, with the engine copying through shared memory.

The calls are those of its vLLM adapter. The ports are fixed, as this runs in a network namespace of its own.
"""

import itertools
import json
import os
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import zmq
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey
from lmcache.v1.multiprocess.transfer_context import create_transfer_context
from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

from benchmarks.compare import measures
from benchmarks.compare.system import MEMORY_BYTES, PEER_MEMORY_BYTES, running, until
from benchmarks.workload import BLOCK_TOKENS, CHUNK_TOKENS, Pages

_PROGRAM = Path(sys.executable).with_name("lmcache")
_CHUNK_BLOCKS = CHUNK_TOKENS // BLOCK_TOKENS
_IN_FLIGHT = 32
_TIMEOUT_S = 120.0

_ids = itertools.count(1)
_ports = itertools.count(21000, 10)


class Engine:
    def __init__(self, rpc: Any, pages: Pages) -> None:
        self._rpc, self._pages = rpc, pages
        self._kv = {f"layer.{i}": torch.from_numpy(array).view(torch.bfloat16) for i, array in enumerate(pages.tensors)}
        self.context = create_transfer_context(self._kv, instance_id=next(_ids), req_client=rpc, mode="engine_driven")
        hints = {"kv_layout": "NHD"}
        self.context.register(self._kv, pages.geometry.name, 1, _CHUNK_BLOCKS, _TIMEOUT_S, layout_hints=hints)

    def store(self, tokens: list[int]) -> None:
        request = f"r{next(_ids)}"
        self._transfer(self.context.submit_store, tokens, request, self._pages.sources)
        self._rpc.end_session(request)

    def lookup(self, tokens: list[int]) -> tuple[int, dict[str, Any]]:
        key = self._key(tokens, f"r{next(_ids)}", None)
        self._rpc.lookup(key, 1).result(_TIMEOUT_S)
        chunks = self._rpc.wait_prefetch_status(key.request_id, _TIMEOUT_S).result(_TIMEOUT_S)
        return chunks * CHUNK_TOKENS, {"key": key, "tokens": tokens, "locked": chunks > 0}

    def retrieve(self, hit: dict[str, Any]) -> None:
        self._transfer(self.context.submit_retrieve, hit["tokens"], hit["key"].request_id, self._pages.targets)
        hit["locked"] = False

    def release(self, hit: dict[str, Any]) -> None:
        if hit["locked"]:
            self._rpc.free_lookup_locks(hit["key"], 1).result(_TIMEOUT_S)
        self._rpc.end_session(hit["key"].request_id).result(_TIMEOUT_S)

    def look_up_many(self, tokens: list[int], count: int) -> None:
        for _ in range(count // _IN_FLIGHT):
            keys = [self._key(tokens, f"r{next(_ids)}", None) for _ in range(_IN_FLIGHT)]
            _results([self._rpc.lookup(key, 1) for key in keys])
            found = _results([self._rpc.wait_prefetch_status(key.request_id, _TIMEOUT_S) for key in keys])
            assert set(found) == {len(tokens) // CHUNK_TOKENS}
            _results([self._rpc.free_lookup_locks(key, 1) for key in keys])
            _results([self._rpc.end_session(key.request_id) for key in keys])

    def _key(self, tokens: list[int], request: str, worker: int | None) -> Any:
        model = self._pages.geometry.name
        return IPCCacheServerKey(model, 1, worker, tuple(tokens), 0, len(tokens), request, num_kv_readers=1)

    def _transfer(self, submit: Any, tokens: list[int], request: str, block_ids: list[int]) -> None:
        key, event = self._key(tokens, request, 0), self.context.create_recorded_event()
        assert submit(request, key, self._kv, [block_ids], event, _CHUNK_BLOCKS).result(_TIMEOUT_S)


class Server:
    def __init__(self, port: int, pid: int, start_s: float, disk: Path | None) -> None:
        self.port, self.pid, self.start_s, self._disk = port, pid, start_s, disk
        self.rpc = RequestClientFactory.create(f"tcp://127.0.0.1:{port}", context=zmq.Context.instance())

    @contextmanager
    def engine(self, memory: Pages) -> Iterator[Engine]:
        engine = Engine(self.rpc, memory)
        yield engine
        engine.context.unregister().result(_TIMEOUT_S)
        engine.context.close()

    def status(self) -> Any:
        return _get(self.port + 1, "/status")

    def clear_memory(self) -> None:
        def cleared() -> bool:
            self.rpc.clear().result(_TIMEOUT_S)
            return not self.status()["storage_manager"]["l1_manager"]["total_object_count"]

        until(cleared, "the server to empty")

    def chunks_on_disk(self) -> int:
        return len(list(self._disk.rglob("*.data"))) if self._disk else 0


class LMCache:
    transports = ("ucx",)
    memory = Pages

    @contextmanager
    def server(self, disk: Path | None = None, coordinator_port: int = 0) -> Iterator[Server]:
        port, memory_bytes = next(_ports), PEER_MEMORY_BYTES if coordinator_port else MEMORY_BYTES
        flags = f"""
            --host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {port + 1} --prometheus-port {port + 2}
            --transport zmq --chunk-size {CHUNK_TOKENS} --max-workers 1 --l1-size-gb {memory_bytes >> 30}
            --no-l1-use-lazy --eviction-policy LRU --supported-transfer-mode engine_driven
            --shm-name bench_{os.getpid()}_{port} --disable-observability""".split()
        if disk:
            disk.mkdir()
            flags += ["--l2-adapter", json.dumps({"type": "fs_native", "base_path": str(disk), "use_odirect": True})]
        if coordinator_port:
            flags += f"""
                --coordinator-url http://127.0.0.1:{coordinator_port} --coordinator-advertise-ip 127.0.0.1
                --coordinator-heartbeat-interval 1 --l1-align-bytes 65536
                --p2p-advertise-url 127.0.0.1:{port + 3}""".split()
        start = time.perf_counter()
        with running([_PROGRAM, "server", *flags], lambda: _answers(port + 1, "/healthcheck")) as pid:
            server = Server(port, pid, time.perf_counter() - start, disk)
            yield server
            server.rpc.close()

    @contextmanager
    def pair(self, transport: str) -> Iterator[tuple[Server, Server]]:
        port = next(_ports)
        with (
            running(
                [_PROGRAM, "coordinator", "--host", "127.0.0.1", "--port", port], lambda: _answers(port, "/healthz")
            ),
            self.server(coordinator_port=port) as holder,
            self.server(coordinator_port=port) as server,
        ):
            until(lambda: all(each.status().get("p2p_peer_count") == 1 for each in (holder, server)), "peers to meet")
            yield holder, server


def _results(futures: Sequence[Any]) -> list[Any]:
    return [future.result(_TIMEOUT_S) for future in futures]


def _get(port: int, path: str) -> Any:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
        return json.load(response)


def _answers(port: int, path: str) -> bool:
    with suppress(OSError):
        _get(port, path)
        return True
    return False


if __name__ == "__main__":
    measures.main(LMCache())
