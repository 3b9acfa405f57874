"""A node's state as Prometheus metrics, read when it is scraped."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sized

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvmesh_api.v1.admin_pb2 import NodeStatus
from kvmesh_api.v1.model_pb2 import BOTH, DECODE, PREFILL, Role
from kvmesh_node.admin.status import node_status
from kvmesh_node.core.tier import Usage
from kvmesh_node.metrics import TIER_NAMES
from kvmesh_node.parts import Parts


class Gauges(Collector):
    def __init__(self, parts: Parts, clients: Sized) -> None:
        self._parts, self._clients = parts, clients

    def collect(self) -> Iterator[Metric]:
        status = node_status(self._parts, len(self._clients))
        yield from self._memory(status)
        yield from _engines(status)
        yield from _cluster(status)

    def _memory(self, status: NodeStatus) -> Iterator[Metric]:
        capacity, chunks, failing, used = (Counter[tuple[str, ...]]() for _ in range(4))
        for tier in status.tiers:
            name = TIER_NAMES[tier.tier]
            capacity[name,] += tier.capacity_bytes
            chunks[name,] += tier.chunks
            failing[name,] += bool(tier.error)
            used.update({(name, state): getattr(tier, f"{state}_bytes") for state in Usage._fields})
        yield _gauge("tier_capacity_bytes", "The size of each tier", capacity, "tier")
        yield _gauge("tier_bytes", "Bytes in each state; they sum to the capacity", used, "tier", "state")
        yield _gauge("tier_chunks", "Cached chunks", chunks, "tier")
        yield _gauge("tier_failing", "1 while a tier reports an error", failing, "tier")

        tiers = self._parts.tiers
        evictions = CounterMetricFamily("kvmesh_evictions", "Chunks evicted to make room", labels=["tier"])
        evictions.add_metric(["host"], tiers.host.evictions)
        if tiers.gpus:
            evictions.add_metric(["gpu"], sum(gpu.tier.evictions for gpu in tiers.gpus))
        if tiers.disk is not None:
            evictions.add_metric(["disk"], tiers.disk.evictions)
        yield evictions
        yield _gauge("leases", "Lookups and hand-offs that are keeping chunks", status.leases)
        yield _gauge("holds", "Claims on chunks that are being read or written", status.holds)
        yield _gauge("pinned_bytes", "Host memory that operators have pinned", status.pinned_bytes)
        unlimited = self._parts.lookups.unlimited.hit_rate
        yield _gauge("unlimited_hit_ratio", "The estimated hit rate of a cache that never evicts", unlimited)


def _engines(status: NodeStatus) -> Iterator[Metric]:
    engines = status.engines
    roles: dict[tuple[str, ...], int] = {
        (Role.Name(role).lower(),): len({one.engine.id for one in engines if one.engine.role == role})
        for role in (BOTH, PREFILL, DECODE)
    }
    yield _gauge("engines", "Attached engines", roles, "role")
    yield _gauge("engine_requests", "Requests that the attached engines are running", sum(e.requests for e in engines))
    yield _gauge("engine_used_blocks", "Blocks that those requests use", sum(e.used_blocks for e in engines))
    yield _gauge("engine_blocks", "Blocks that the attached engines have", sum(e.engine.total_blocks for e in engines))


def _cluster(status: NodeStatus) -> Iterator[Metric]:
    failing = sum(not peer.healthy for peer in status.peers)
    health: dict[tuple[str, ...], int] = {("healthy",): len(status.peers) - failing, ("failing",): failing}
    yield _gauge("peers", "Peers that this node has dealt with", health, "health")
    info: dict[tuple[str, ...], int] = {(status.version, status.transport): 1}
    yield _gauge("node_info", "Always 1", info, "version", "transport")
    if status.controller != "none":
        yield _gauge("controller_connected", "1 while a controller is reachable", status.controller == "connected")


def _gauge(name: str, meaning: str, values: float | Mapping[tuple[str, ...], float], *labels: str) -> Metric:
    family = GaugeMetricFamily(f"kvmesh_{name}", meaning, labels=labels)
    for label_values, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric(label_values, value)
    return family
