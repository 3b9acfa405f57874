"""The controller at scale: real replicas and etcd, and simulated nodes that run the real reporter.

python -m benchmarks.controller [scale] [recovery] [intake] [latency] [growth] [reporter]
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import multiprocessing
import random
import shutil
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import psutil
from aetcd import rpc

from benchmarks.report import Figure, publish
from benchmarks.simulated_nodes import (
    MODEL,
    NAMESPACE,
    SHARED,
    SimulatedNode,
    hashes_of,
    keys_of,
    start_nodes,
    stop_nodes,
    until,
)
from kvmesh_api.channels import Dialer, network_channel
from kvmesh_api.errors import NotFound
from kvmesh_api.reports import MAX_ENTRY_IDS
from kvmesh_api.v1.controller_pb2 import LocateRequest, RouteRequest
from kvmesh_api.v1.controller_pb2_grpc import ControllerServiceStub
from kvmesh_api.v1.model_pb2 import HOST
from kvmesh_cli.local import LocalCluster, Process
from kvmesh_controller.index.placement import Placement
from kvmesh_serving import process
from kvmesh_serving.tasks import Tasks

NODE_CHUNKS = 10_000
PROMPT_CHUNKS = 512


def placements(controller: Process) -> int:
    """A status of one node is the quickest way to the count. It is 0 while that node is not a member."""
    with controller.admin() as admin, contextlib.suppress(NotFound):
        return admin.status(nodes=["node-1"]).controller.placements
    return 0


async def indexed(controller: Process, count: int) -> None:
    async with asyncio.timeout(120):
        while await asyncio.to_thread(placements, controller) != count:
            await asyncio.sleep(0.05)


def timings_ms(address: str, method: str, requests: list[Any], seconds: float) -> list[float]:
    """One call every 2 ms or so."""
    timings, end = [], time.monotonic() + seconds
    with network_channel(address, None, "controller") as channel:
        call = getattr(ControllerServiceStub(channel), method)
        call(requests[0])
        for request in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(requests)):
            started = time.perf_counter()
            response = call(request)
            timings.append((time.perf_counter() - started) * 1e3)
            assert response.ByteSize(), "nothing was found"
            time.sleep(0.002)
    return timings


async def timed_calls(controller: Process, method: str, requests: list[Any], seconds: float) -> list[float]:
    """From a process of its own, so that the simulated nodes' work is not counted."""
    arguments = controller.address, method, requests, seconds

    def call() -> list[float]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(timings_ms, arguments)

    return await asyncio.to_thread(call)


def locate(numbers: range) -> LocateRequest:
    return LocateRequest(namespaces=[NAMESPACE], hashes=hashes_of(numbers))


def milliseconds(name: str, timings: list[float], percentile: int, target: float | None = None) -> Figure:
    label = "longest" if percentile == 100 else f"p{percentile}"
    value = float(np.percentile(timings, percentile))
    return Figure(f"{name}, {label}", value, "ms", target=target, lower_is_better=True)


async def scale(local: LocalCluster) -> list[Figure]:
    """1,000 nodes of 10,000 distinct chunks each."""
    etcd = local.etcd()
    controller = local.controller(etcd=etcd)
    server = psutil.Process(controller.pid)
    empty_bytes = server.memory_info().rss
    nodes = await start_nodes(range(1, 1001), [controller.address], NODE_CHUNKS)
    await indexed(controller, total := len(nodes) * NODE_CHUNKS)
    each_bytes = (server.memory_info().rss - empty_bytes) / total

    started = time.monotonic()
    replica = await asyncio.to_thread(local.controller, etcd=etcd)
    assert await asyncio.to_thread(placements, replica) == total
    ready_s = time.monotonic() - started
    await asyncio.to_thread(replica.stop)

    server.cpu_percent()
    await asyncio.sleep(3)
    idle_percent = server.cpu_percent()
    for at, node in enumerate(nodes):
        node.share(PROMPT_CHUNKS - at % PROMPT_CHUNKS)
    await indexed(controller, total + sum(len(node.shared) for node in nodes))
    route = RouteRequest(model=MODEL.name, hashes=hashes_of(nodes[0].held[:32]), chunk_tokens=256, limit=3)
    hot = await timed_calls(controller, "Locate", [locate(SHARED)], 2)
    routed = await timed_calls(controller, "Route", [route], 2)
    await stop_nodes(nodes)
    return [
        Figure("Memory for a placement, of 10 million", each_bytes, "bytes", target=120, lower_is_better=True),
        Figure("A new replica, from start to serving them", ready_s, "s", target=20, lower_is_better=True),
        Figure("One replica with 1,000 idle nodes", idle_percent, "% of a core"),
        milliseconds("Locate of 512 chunks, 1,000 nodes holding 1 to 512 of them", hot, 50),
        milliseconds("Route of 8,192 tokens among 1,000 engines", routed, 50),
    ]


async def recovery(local: LocalCluster) -> list[Figure]:
    """The same cluster loses the replica that all its nodes report to, and then all that etcd holds."""
    etcd = local.etcd()
    first, second = local.controller(etcd=etcd), local.controller(etcd=etcd)
    second.stop()
    nodes = await start_nodes(range(1, 1001), [first.address, second.address], NODE_CHUNKS)
    await asyncio.to_thread(second.start)

    async def seconds_until_whole() -> float:
        started = time.monotonic()
        for node in nodes:
            node.store(1, evict=False)
        await indexed(second, sum(len(node.held) for node in nodes))
        return time.monotonic() - started

    first.kill()
    failover_s = await seconds_until_whole()
    etcd[0].kill()
    shutil.rmtree(local.directory / etcd[0].name)
    await asyncio.to_thread(etcd[0].start)
    rebuild_s = await seconds_until_whole()
    await stop_nodes(nodes)
    return [
        Figure("1,000 nodes fail over, and each has a new chunk seen", failover_s, "s", target=5, lower_is_better=True),
        Figure("10 million placements are rebuilt in an empty etcd", rebuild_s, "s"),
    ]


async def one_key_a_chunk(etcd: Process) -> float:
    """Changes a second, in full transactions, with several under way."""
    dialer = Dialer([etcd.address], None, None)
    stub, requests = rpc.KVStub(dialer.channel()), []
    for start in range(0, 128_000, 128):
        puts = [rpc.PutRequest(key=key, value=b"node") for key in keys_of(range(start, start + 128))]
        requests.append(rpc.TxnRequest(success=[rpc.RequestOp(request_put=put) for put in puts]))

    async def send(share: list[Any]) -> None:
        for request in share:
            await stub.Txn(request)

    started = time.monotonic()
    await asyncio.gather(*(send(requests[at::8]) for at in range(8)))
    rate = 128 * len(requests) / (time.monotonic() - started)
    await dialer.close()
    return rate


async def intake(local: LocalCluster) -> list[Figure]:
    """100 full nodes replace their chunks as fast as they can. Half of the changes are removals."""
    [alone] = local.etcd()
    baseline = await one_key_a_chunk(alone)
    alone.stop()
    controller = local.controller(etcd=local.etcd())
    nodes, rounds, chunks = await start_nodes(range(1, 101), [controller.address], NODE_CHUNKS), 20, 1024
    await indexed(controller, len(nodes) * NODE_CHUNKS)

    async def churn(node: SimulatedNode) -> None:
        for _ in range(rounds):
            node.store(chunks, evict=True)
            await until(lambda: not node.reporter.backlog)
        asker = nodes[1] if node is nodes[0] else nodes[0]
        while not await asker.reporter.locate([NAMESPACE], hashes_of(node.held[-1:]), 5):
            await asyncio.sleep(0.1)

    started = time.monotonic()
    await asyncio.gather(*map(churn, nodes))
    rate = 2 * chunks * rounds * len(nodes) / (time.monotonic() - started)
    await indexed(controller, len(nodes) * NODE_CHUNKS)
    await stop_nodes(nodes)
    return [Figure("Changes taken in", rate, "a second", "one etcd key a chunk", baseline, target=5)]


async def latency(local: LocalCluster) -> list[Figure]:
    """100 nodes each store 100 chunks twice a second, and evict on every other store, so the index keeps growing."""
    etcd = local.etcd()
    writer, reader = local.controller(etcd=etcd), local.controller(etcd=etcd)
    *nodes, steady = await start_nodes(range(1, 102), [writer.address], NODE_CHUNKS)
    [observer] = await start_nodes([102], [reader.address], 0)
    await indexed(reader, (len(nodes) + 1) * NODE_CHUNKS)

    async def churn(node: SimulatedNode) -> None:
        for turn in itertools.count():
            await asyncio.sleep(random.expovariate(2))
            node.store(100, evict=bool(turn % 2))

    async def time_to_see() -> float:
        started, hashes = time.perf_counter(), hashes_of(random.choice(nodes).store(1, evict=False))
        while not await observer.reporter.locate([NAMESPACE], hashes, 5):
            await asyncio.sleep(0.002)
        return (time.perf_counter() - started) * 1e3

    churning = Tasks()
    for node in nodes:
        churning.spawn(churn(node))
    seen = [await time_to_see() for _ in range(1000)]
    prompts = [locate(steady.held[at : at + PROMPT_CHUNKS]) for at in range(0, NODE_CHUNKS, PROMPT_CHUNKS)][:-1]
    located = await timed_calls(writer, "Locate", prompts, 15)
    await churning.cancel()
    await stop_nodes([*nodes, steady, observer])
    return [
        milliseconds("A stored chunk is visible at another replica", seen, 99, target=100),
        milliseconds("Locate of 512 chunks", located, 50),
        milliseconds("Locate of 512 chunks", located, 99, target=5),
        milliseconds("Locate of 512 chunks", located, 100),
    ]


async def growth(_: LocalCluster) -> list[Figure]:
    """The index alone, in CPU time: its longest step on the way to 10 million placements, and on the way back."""
    placement, rng, steps = Placement(), np.random.default_rng(0), []
    holders, tiers = [placement.add_holder() for _ in range(1000)], np.full(MAX_ENTRY_IDS, HOST, np.uint8)
    for holder in itertools.takewhile(lambda _: len(placement) < 10**7, itertools.cycle(holders)):
        ids, started = rng.integers(0, 2**64, MAX_ENTRY_IDS, np.uint64), time.thread_time()
        placement.update(holder, ids, tiers)
        steps.append((time.thread_time() - started) * 1e3)
    for holder in holders[:100]:
        placement.remove_holder(holder)
    marks = [time.thread_time(), *(time.thread_time() for _ in placement.sweep()), time.thread_time()]
    return [
        milliseconds("Indexing 4,096 placements, from none to 10 million", steps, 50),
        milliseconds("Indexing 4,096 placements, from none to 10 million", steps, 100),
        milliseconds("A step of sweeping away 100 dead nodes", list(np.diff(marks) * 1e3), 100),
    ]


class _LargeNode(SimulatedNode):
    """Keeps its keys in a dict, as a real node does."""

    def __init__(self, controller: Process) -> None:
        super().__init__(1, [controller.address], 1_000_000)
        self._keys = dict.fromkeys(keys_of(self.held), HOST)

    def tier_of(self, key: bytes) -> int:
        return self._keys.get(key, 0)

    def host_keys(self) -> list[bytes]:
        return list(self._keys)


async def reporter(local: LocalCluster) -> list[Figure]:
    """What reporting costs a node with a million chunks."""
    node = _LargeNode(local.controller(etcd=local.etcd()))
    marks, started = [time.thread_time()], time.monotonic()
    node.reporter.start()
    while not node.reporter.connected or node.reporter.backlog:
        await asyncio.sleep(0.001)
        marks.append(time.thread_time())
    announced_s, cpu_s = time.monotonic() - started, time.process_time()
    await asyncio.sleep(10)
    idle_percent = (time.process_time() - cpu_s) * 10
    await stop_nodes([node])
    return [
        Figure("A node announces a million chunks", announced_s, "s"),
        milliseconds("A turn of its loop meanwhile", list(np.diff(marks) * 1e3), 99),
        milliseconds("A turn of its loop meanwhile", list(np.diff(marks) * 1e3), 100),
        Figure("An idle node's reporter", idle_percent, "% of a core"),
    ]


PARTS: dict[str, Callable[[LocalCluster], Awaitable[list[Figure]]]] = {
    part.__name__: part for part in (scale, recovery, intake, latency, growth, reporter)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    names = parser.parse_args().parts
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")

    async def measure(_: asyncio.Event) -> None:
        logging.getLogger("kvmesh_node").setLevel(logging.ERROR)
        figures = []
        for name in names or PARTS:
            with LocalCluster() as local:
                figures += await PARTS[name](local)
        publish("-".join(["controller", *names]), figures)

    process.run(measure)


if __name__ == "__main__":
    main()
