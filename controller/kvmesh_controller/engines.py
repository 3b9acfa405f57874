"""The cluster's engines, each pieced together from what the nodes beside its ranks say. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvmesh_api.keys import model_digest
from kvmesh_api.v1.model_pb2 import BOTH, ROLE_UNSPECIFIED, EngineStatus, Role


@dataclass(eq=False, slots=True)
class ClusterEngine:
    """One model of one engine."""

    id: str
    layout: bytes
    """The model's digest."""
    reports: dict[str, EngineStatus] = field(default_factory=dict)
    """By node."""
    status: EngineStatus = field(default_factory=EngineStatus)
    has_url: bool = False
    rank_nodes: list[str] = field(default_factory=list)
    """The node beside each rank. One that has not registered yet is taken to be beside the first that has."""

    def plays(self, role: "Role.ValueType") -> bool:
        return role == ROLE_UNSPECIFIED or self.status.engine.role in (role, BOTH, ROLE_UNSPECIFIED)

    def merge(self, switched_to: "Role.ValueType | None") -> None:
        """The scheduler's node has the address and the load. A switch of role counts at whichever node it is made."""
        by_rank = sorted(self.reports.items(), key=lambda pair: (min(pair[1].ranks, default=1 << 32), pair[0]))
        reports = [report for _, report in by_rank]
        role = self.status.engine.role if switched_to is None else switched_to
        self.status = status = EngineStatus()
        status.CopyFrom(next((report for report in reports if report.engine.url), reports[0]))
        if any(report.engine.role == role for report in reports):
            status.engine.role = role
        for report in reports:
            status.engine.adapters.update(report.engine.adapters)
            status.engine.total_blocks = max(status.engine.total_blocks, report.engine.total_blocks)
            status.requests, status.tokens = max(status.requests, report.requests), max(status.tokens, report.tokens)
            status.used_blocks = max(status.used_blocks, report.used_blocks)
        nodes = {rank: node for node, report in reversed(by_rank) for rank in report.ranks}
        self.has_url = bool(status.engine.url)
        status.ranks[:] = sorted(nodes)
        self.rank_nodes = [nodes.get(rank, by_rank[0][0]) for rank in range(status.model.world)]


class EngineDirectory:
    def __init__(self) -> None:
        self._engines: dict[tuple[str, bytes], ClusterEngine] = {}
        self._by_node: dict[str, set[tuple[str, bytes]]] = {}
        self._by_name: dict[str, dict[ClusterEngine, str]] = {}

    def __len__(self) -> int:
        return len(self._engines)

    def all(self) -> list[ClusterEngine]:
        return list(self._engines.values())

    def names(self) -> list[str]:
        return sorted(self._by_name)

    def serving(self, name: str) -> dict[ClusterEngine, str]:
        """The engines that serve a model or an adapter by this name, with the adapter's fingerprint, if it is one."""
        return self._by_name.get(name, {})

    def update(self, node: str, reports: Iterable[EngineStatus]) -> None:
        """Replace all that a node has said."""
        now = {(report.engine.id, model_digest(report.model)): report for report in reports}
        for key in self._by_node.pop(node, set()) - now.keys():
            self._replace(key, node, None)
        for key, report in now.items():
            self._replace(key, node, report)
        if now:
            self._by_node[node] = set(now)

    def _replace(self, key: tuple[str, bytes], node: str, report: EngineStatus | None) -> None:
        engine = self._engines.setdefault(key, ClusterEngine(*key))
        for name in _served_names(engine) if engine.reports else ():
            del self._by_name[name][engine]
            if not self._by_name[name]:
                del self._by_name[name]
        before = engine.reports.pop(node, None)
        if report:
            engine.reports[node] = report
        if not engine.reports:
            del self._engines[key]
            return
        engine.merge(report.engine.role if report and before and report.engine.role != before.engine.role else None)
        for name, adapter in _served_names(engine).items():
            self._by_name.setdefault(name, {})[engine] = adapter


def _served_names(engine: ClusterEngine) -> dict[str, str]:
    return {**engine.status.engine.adapters, engine.status.model.name: ""}
