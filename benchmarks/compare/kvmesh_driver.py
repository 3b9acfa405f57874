"""kvmesh with its default settings, through its public API."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import kvmesh
from benchmarks.compare import measures
from benchmarks.compare.system import MEMORY_BYTES, PEER_MEMORY_BYTES, until
from benchmarks.workload import BLOCK_AXIS, BLOCK_TOKENS, Pages
from kvmesh_api.v1.model_pb2 import DISK, HOST
from kvmesh_cli.bench.limits import Limits
from kvmesh_cli.certs import issue_all
from kvmesh_cli.local import LocalCluster

_IN_FLIGHT = 32


class Engine:
    def __init__(self, client: kvmesh.Client, pages: Pages) -> None:
        self._pages = pages
        self.cache = client.register(
            pages.tensors, model=pages.geometry.name, weights="random", block_tokens=BLOCK_TOKENS, block_axis=BLOCK_AXIS
        )

    def store(self, tokens: list[int]) -> None:
        stored = self.cache.store(tokens, self._pages.sources[: len(tokens) // BLOCK_TOKENS]).result()
        assert stored == len(tokens), f"stored {stored} of {len(tokens)} tokens"

    def lookup(self, tokens: list[int]) -> tuple[int, kvmesh.Hit]:
        hit = self.cache.lookup(tokens)
        return hit.tokens, hit

    def retrieve(self, hit: kvmesh.Hit) -> None:
        loaded = self.cache.retrieve(hit, self._pages.targets[: hit.tokens // BLOCK_TOKENS]).result()
        assert loaded == hit.tokens, f"loaded {loaded} of {hit.tokens} tokens"

    def release(self, hit: kvmesh.Hit) -> None:
        hit.release()

    def look_up_many(self, tokens: list[int], count: int) -> None:
        for _ in range(count // _IN_FLIGHT):
            for future in [self.cache.lookup_async(tokens) for _ in range(_IN_FLIGHT)]:
                with future.result() as hit:
                    assert hit.tokens == len(tokens)


class Node:
    """Starts one, and waits for all of its memory."""

    def __init__(self, cluster: LocalCluster, *flags: object, memory_bytes: int = MEMORY_BYTES, **options: Any) -> None:
        start = time.perf_counter()
        process = cluster.node(*flags, host_memory=str(memory_bytes), **options)
        self.start_s = time.perf_counter() - start
        self.pid, self.socket, self.admin = process.pid, process.socket, process.admin()
        until(lambda: self.tier(HOST).ready_bytes == self.tier(HOST).capacity_bytes, "the node's memory")

    def status(self) -> Any:
        return self.admin.status().nodes[0]

    def wait_connected(self) -> None:
        until(lambda: self.status().controller == "connected", "the node to reach its controller")

    def tier(self, kind: int) -> Any:
        return next(tier for tier in self.status().tiers if tier.tier == kind)

    @contextmanager
    def engine(self, memory: Pages) -> Iterator[Engine]:
        with kvmesh.connect(self.socket) as client:
            yield Engine(client, memory)

    def clear_memory(self) -> None:
        self.admin.clear(tiers=["host"])
        until(lambda: self.tier(HOST).free_bytes == self.tier(HOST).capacity_bytes, "the node to empty")

    def chunks_on_disk(self) -> int:
        return int(self.tier(DISK).chunks)


class KVMesh:
    transports = ("ucx", "tcp", "tls")
    memory = Pages

    @contextmanager
    def server(self, disk: Path | None = None) -> Iterator[Node]:
        with LocalCluster() as cluster:
            yield Node(cluster, *(["--disk", disk, "--disk-size", "4GiB"] if disk else []))

    @contextmanager
    def pair(self, transport: str) -> Iterator[tuple[Node, Node]]:
        carrier = "ucx" if transport == "ucx" else "tcp"
        with tempfile.TemporaryDirectory() as certificates:
            issue_all(Path(certificates))
            with LocalCluster(tls=Path(certificates) if transport == "tls" else None) as cluster:
                options = {"controllers": [cluster.controller(etcd=cluster.etcd())], "memory_bytes": PEER_MEMORY_BYTES}
                holder, node = (Node(cluster, "--transport", carrier, **options) for _ in range(2))
                holder.wait_connected()
                node.wait_connected()
                yield holder, node
                carriers = {peer.transport for peer in node.status().peers if peer.received_bytes}
                assert carriers <= {carrier}, f"{carriers} carried the bytes, not {carrier}"


if __name__ == "__main__":
    measures.main(KVMesh(), Limits)
