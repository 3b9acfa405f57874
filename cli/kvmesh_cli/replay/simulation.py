"""Runs a trace through the nodes' own bookkeeping and the controller's own router, with no bytes behind them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from kvmesh_api.keys import NAMESPACE_BYTES
from kvmesh_cli.replay.trace import Request
from kvmesh_controller.routing import Candidate, Router
from kvmesh_node.core.chunk import PAGE_BYTES
from kvmesh_node.core.tier import MemoryTier

_UNTIMED_GAP_S = 0.25
"""Between requests that have no timestamp."""


@dataclass(frozen=True)
class Outcome:
    capacity_chunks: int
    hit_chunks: int
    hit_rate: float
    """Counting only what was cached on the node that took the request."""
    evictions: int
    node_requests: list[int]
    node_chunks: list[int]
    """The chunks that each node was asked for."""
    busiest_by_requests: float
    busiest_by_chunks: float
    """The busiest node's load, over the mean."""


class Node:
    def __init__(self, capacity_chunks: int, policy: str, clock: Callable[[], float]) -> None:
        self.tier = MemoryTier(capacity_chunks * PAGE_BYTES, capacity_chunks * PAGE_BYTES, policy, clock)
        self.tier.grow()
        self.requests = self.asked_chunks = self.hit_chunks = 0

    def cached_chunks(self, keys: list[bytes]) -> int:
        return len(list(takewhile(self.tier.chunks.__contains__, keys)))

    def serve(self, keys: list[bytes]) -> None:
        """Look a prompt up, and store the rest of it."""
        tier, hit = self.tier, self.cached_chunks(keys)
        self.requests += 1
        self.asked_chunks += len(keys)
        self.hit_chunks += hit
        tier.looked_up(keys)
        tier.storing(keys)
        for position in range(hit, len(keys)):
            parent = keys[position - 1][NAMESPACE_BYTES:] if position else b""
            chunk = tier.reserve(keys[position], parent, b"", PAGE_BYTES)
            if chunk is None:
                break
            tier.commit(chunk)


def replay(
    requests: Sequence[Request],
    capacity_chunks: int,
    *,
    policy: str = "density",
    nodes: int = 1,
    round_robin: bool = False,
    chunk_tokens: int = 512,
) -> Outcome:
    """Each request is served whole before the next arrives. The nodes share the capacity equally."""
    now = 0.0
    cluster = [Node((capacity_chunks + index) // nodes, policy, lambda: now) for index in range(nodes)]
    router = Router(lambda: now)
    for number, (time_s, keys) in enumerate(requests):
        now = now + _UNTIMED_GAP_S if time_s is None else max(now, time_s)
        node = cluster[number % nodes] if round_robin or nodes == 1 else _route(router, cluster, keys, chunk_tokens)
        node.serve(keys)
    hits = sum(node.hit_chunks for node in cluster)
    served, asked = [node.requests for node in cluster], [node.asked_chunks for node in cluster]
    evictions = sum(node.tier.evictions for node in cluster)
    return Outcome(
        capacity_chunks, hits, hits / max(sum(asked), 1), evictions, served, asked, _busiest(served), _busiest(asked)
    )


def _route(router: Router, cluster: list[Node], keys: list[bytes], chunk_tokens: int) -> Node:
    hits = [node.cached_chunks(keys) * chunk_tokens for node in cluster]
    anywhere, tokens = max(hits), len(keys) * chunk_tokens
    candidates = [
        Candidate(node, keys, chunk_tokens, host_tokens=hit, peer_tokens=anywhere - hit)
        for node, hit in zip(cluster, hits, strict=True)
    ]
    best = router.rank(candidates, tokens)[0]
    router.routed(best, tokens)
    assert isinstance(best.candidate.engine, Node)
    return best.candidate.engine


def _busiest(loads: list[int]) -> float:
    return max(loads) * len(loads) / sum(loads) if any(loads) else 1.0
