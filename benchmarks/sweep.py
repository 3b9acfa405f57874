"""kvmesh alone, at the edges of its inputs. Name sections to run; with none it runs all, and updates the manual."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import kvmesh
from benchmarks.compare.kvmesh_driver import Engine, Node
from benchmarks.report import Figure, publish, record
from benchmarks.workload import (
    CHUNK_TOKENS,
    Geometry,
    Pages,
    gbps,
    median_of,
    medians,
    memory_bytes,
    new_prompt,
    seconds,
)
from kvmesh_api.v1.model_pb2 import HOST
from kvmesh_cli.bench.limits import Limits
from kvmesh_cli.certs import issue_all
from kvmesh_cli.local import LocalCluster

MILLION = 1 << 20
SIZES = (
    Geometry("one chunk of 8B", layers=32, heads=8, head_size=128, tokens=CHUNK_TOKENS),
    Geometry("one chunk of 135M", layers=30, heads=3, head_size=64, tokens=CHUNK_TOKENS),
    Geometry("a million tokens", layers=1, heads=1, head_size=128, tokens=MILLION),
)
# 512 MiB each.
RUNS = (
    Geometry("1 KiB runs", layers=64, heads=1, head_size=32, tokens=131072, parts=1),
    Geometry("4 KiB runs", layers=32, heads=1, head_size=128, tokens=32768),
    Geometry("8 KiB runs", layers=32, heads=2, head_size=128, tokens=16384),
    Geometry("32 KiB runs", layers=32, heads=8, head_size=128, tokens=4096),
    Geometry("2 MiB runs", layers=1, heads=512, head_size=128, tokens=4096, parts=1),
)
SMALLEST = Geometry("4 KiB chunks", layers=1, heads=1, head_size=8, tokens=MILLION, parts=1)
PER_CLIENT = Geometry("a client's prompt", layers=8, heads=2, head_size=128, tokens=1024)
CLIENT_S = 2.0


def copies(cluster: LocalCluster, geometries: tuple[Geometry, ...]) -> Iterator[Figure]:
    node = Node(cluster, memory_bytes=2 << 30)
    for geometry in geometries:
        pages, limits = Pages(geometry), Limits(geometry.size_bytes)
        with node.engine(pages) as engine:
            rounds = 5 if geometry.tokens > CHUNK_TOKENS else 30
            rates = medians(partial(_copy_rates, node, engine, pages, limits), rounds)
        for verb in ("Store", "Retrieve"):
            yield Figure(f"{verb}, {geometry.name}", rates[verb], "GB/s", "memcpy", rates["memcpy"])
        if geometry in SIZES:
            yield Figure(f"Lookup, {geometry.name}", rates["Lookup"], "ms")


def _copy_rates(node: Node, engine: Engine, pages: Pages, limits: Limits) -> dict[str, float]:
    node.clear_memory()
    pages.wipe()
    prompt, size_bytes = new_prompt(pages.geometry.tokens), pages.geometry.size_bytes
    rates = {"Store": gbps(size_bytes, seconds(lambda: engine.store(prompt)))}
    rates["memcpy"] = gbps(size_bytes, limits.memcpy_s())
    start = time.perf_counter()
    with engine.cache.lookup(prompt) as hit:
        rates["Lookup"] = (time.perf_counter() - start) * 1e3
        rates["Retrieve"] = gbps(size_bytes, seconds(lambda: engine.retrieve(hit)))
    pages.verify()
    return rates


def clients(cluster: LocalCluster) -> Iterator[Figure]:
    node, context = Node(cluster, memory_bytes=1 << 30), multiprocessing.get_context("spawn")
    totals = {}
    for count in (1, 32):
        with context.Manager() as shared, ProcessPoolExecutor(count, context) as pool:
            work = partial(_client, node.socket, shared.Barrier(count))
            totals[count] = np.sum(list(pool.map(work, [new_prompt(1024) for _ in range(count)])), axis=0)
    for i, (name, unit) in enumerate([("Lookups", "a second"), ("Retrieves of 8 MiB", "GB/s")]):
        yield Figure(f"{name}, 32 clients that each wait for one", totals[32][i], unit, "1 client", totals[1][i])


def _client(socket: Path, barrier: Any, prompt: list[int]) -> tuple[float, float]:
    def rate(call: Callable[[], object]) -> float:
        barrier.wait(120)
        start, calls = time.perf_counter(), 0
        while (duration_s := time.perf_counter() - start) < CLIENT_S:
            call()
            calls += 1
        return calls / duration_s

    pages = Pages(PER_CLIENT)
    with kvmesh.connect(socket, timeout=60) as client:
        engine = Engine(client, pages)
        engine.store(prompt)
        lookups = rate(partial(_look_up, engine, prompt))
        with engine.cache.lookup(prompt) as hit:
            retrieves = rate(partial(engine.retrieve, hit))
    pages.verify()
    return lookups, gbps(PER_CLIENT.size_bytes, 1 / retrieves)


def _look_up(engine: Engine, prompt: list[int]) -> None:
    with engine.cache.lookup(prompt) as hit:
        assert hit.tokens == len(prompt)


def million(cluster: LocalCluster) -> Iterator[Figure]:
    def times_ms() -> dict[str, float]:
        prompt = new_prompt(8192)
        return {
            "Store of 8k tokens": seconds(lambda: engine.store(prompt)) * 1e3,
            "Lookup of 8k tokens": seconds(lambda: _look_up(engine, prompt)) * 1e3,
            "Status": seconds(node.status) * 1e3,
        }

    node = Node(cluster, memory_bytes=MILLION * SMALLEST.chunk_bytes)
    with node.engine(Pages(SMALLEST)) as engine:
        empty = medians(times_ms, 100)
        node.clear_memory()
        prompts = (np.full(MILLION, number, np.uint32) for number in range(CHUNK_TOKENS))
        fill_s = sum(seconds(partial(engine.store, prompt)) for prompt in prompts)  # type: ignore[arg-type]
        assert node.tier(HOST).chunks == MILLION
        yield Figure("Filling it", MILLION / fill_s, "chunks a second")
        for name, full_ms in medians(times_ms, 100).items():
            yield Figure(f"{name}, when full", full_ms, "ms", "empty", empty[name], lower_is_better=True)
    yield Figure("Memory beyond the arena", memory_bytes(node.pid, "RssAnon") / MILLION, "bytes a chunk")
    yield Figure("Clear", seconds(node.admin.clear), "s")


def admin(cluster: LocalCluster) -> Iterator[Figure]:
    node, prompt = Node(cluster, memory_bytes=64 << 20), new_prompt(8192)
    with node.engine(Pages(SMALLEST)) as engine:

        def times_ms() -> dict[str, float]:
            engine.store(prompt)
            calls = (node.admin.pin, node.admin.unpin, node.admin.prefetch, node.admin.delete)
            return {call.__name__: seconds(partial(call, SMALLEST.name, prompt)) * 1e3 for call in calls}

        yield from (Figure(f"Admin.{name}, 8k tokens", ms, "ms") for name, ms in medians(times_ms, 100).items())
    yield Figure("Admin.status, on a node's socket", median_of(lambda: seconds(node.status), 100) * 1e3, "ms")
    with tempfile.TemporaryDirectory() as certificates:
        issue_all(Path(certificates))
        secure_ms, plain_ms = _cluster_status_ms(Path(certificates)), _cluster_status_ms(None)
    yield Figure("Admin.status, through a controller with TLS", secure_ms, "ms", "no TLS", plain_ms, None, True)

    python_ms = _command_ms("-c", "pass")
    for name, arguments in {
        "import kvmesh": ("-c", "import kvmesh"),
        "kvmesh --help": ("-m", "kvmesh_cli", "--help"),
        "kvmesh status": ("-m", "kvmesh_cli", "status", "--socket", str(node.socket)),
    }.items():
        yield Figure(f"`{name}`", _command_ms(*arguments), "ms", "bare Python", python_ms, lower_is_better=True)


def _cluster_status_ms(tls: Path | None) -> float:
    with LocalCluster(tls=tls) as cluster:
        controller = cluster.controller()
        node = Node(cluster, "--transport", "tcp", memory_bytes=64 << 20, controllers=[controller])
        node.wait_connected()
        with controller.admin() as calls:
            return median_of(lambda: seconds(calls.status), 100) * 1e3


def _command_ms(*arguments: str) -> float:
    run = partial(subprocess.run, [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return median_of(lambda: seconds(run)) * 1e3


SECTIONS: dict[str, Callable[[LocalCluster], Iterator[Figure]]] = {
    "sizes": partial(copies, geometries=SIZES),
    "runs": partial(copies, geometries=RUNS),
    "clients": clients,
    "million": million,
    "admin": admin,
}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(SECTIONS):
        sys.exit(f"usage: python -m benchmarks.sweep [{' | '.join(SECTIONS)}]...")
    tables = []
    for section in sys.argv[1:] or SECTIONS:
        with LocalCluster() as local:
            tables.append(publish(f"sweep-{section}", list(SECTIONS[section](local))))
    if not sys.argv[1:]:
        record("sweep", tables)
