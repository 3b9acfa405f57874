"""The connector's counters, on their way from the scheduler and the workers to vLLM's log and /metrics."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

COUNTERS = {
    "lookups": "Lookups sent to the node.",
    "asked_tokens": "Tokens that were looked up.",
    "hit_tokens": "Tokens that lookups found, including those that vLLM also had.",
    "loaded_tokens": "Tokens that were loaded and not computed.",
    "failed_loads": "Loads that failed, in part or whole, and were computed.",
    "stored_bytes": "Bytes copied to the node.",
    "retrieved_bytes": "Bytes copied from the node.",
    "dropped_stores": "Stores that were given up, under pressure or without a node.",
    "published_hand_offs": "Prefills offered to a decoder.",
    "pulled_hand_offs": "Prefills received whole from another engine.",
    "uncached_requests": "Requests that a key cannot describe.",
}


@dataclass
class Stats(KVConnectorStats):  # type: ignore[misc]
    """How much each counter has grown."""

    data: dict[str, int] = field(default_factory=dict)

    def reset(self) -> None:
        self.data.clear()

    def aggregate(self, other: Self) -> "Stats":
        return Stats({name: _sum((self.data, other.data), name) for name in self.data | other.data})

    def reduce(self) -> dict[str, int]:
        return dict(self.data)

    def is_empty(self) -> bool:
        return not self.data


class Growth:
    """Turns running totals into what has been added since the last call."""

    def __init__(self) -> None:
        self._last: tuple[Mapping[str, int], ...] = ()

    def of(self, *totals: Mapping[str, int]) -> Stats | None:
        if totals == self._last:
            return None
        last, self._last = self._last, totals
        growth = {name: _sum(totals, name) - _sum(last, name) for name in COUNTERS}
        return Stats({name: value for name, value in growth.items() if value})


class PrometheusCounters(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._counters = {
            (name, engine): _counter(self._counter_cls, name, tuple(self._labelnames)).labels(*labels)
            for name in COUNTERS
            for engine, labels in self.per_engine_labelvalues.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(value)


@functools.cache  # vLLM makes its metrics again for each engine in a process, and unregisters only its own
def _counter(kind: Any, name: str, labels: tuple[str, ...]) -> Any:
    return kind(name=f"kvmesh_connector_{name}", documentation=COUNTERS[name], labelnames=labels)


def _sum(totals: tuple[Mapping[str, int], ...], name: str) -> int:
    return sum(total.get(name, 0) for total in totals)
