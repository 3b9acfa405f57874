"""Answers to Route: it finds the engines and their cached tokens, and has the router rank them. No I/O."""

from collections import defaultdict
from collections.abc import Callable
from typing import cast

import numpy as np

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.hashes import HASH_BYTES, TENANT_BYTES, as_tokens, count_hashes, hash_tokens, split_hashes, tenant_of
from kvmesh_api.limits import MAX_KEYS, MAX_TOKENS, check_name
from kvmesh_api.v1.admin_pb2 import HashedPrefix
from kvmesh_api.v1.controller_pb2 import RankedEngine, RouteRequest, RouteResponse
from kvmesh_api.v1.model_pb2 import Role
from kvmesh_controller.cluster import Cluster, Node
from kvmesh_controller.engines import ClusterEngine
from kvmesh_controller.locating import unknown_model
from kvmesh_controller.reach import cached_chunks
from kvmesh_controller.routing import MAX_ROUTED_CHUNKS, Candidate, Ranked, Router


class Dispatcher:
    """`prefetch` is called for each node that should bring a routed prefix into memory."""

    def __init__(self, clock: Callable[[], float], prefetch: Callable[[Node, HashedPrefix], None]) -> None:
        self._router = Router(clock)
        self._prefetch = prefetch

    def route(self, cluster: Cluster, request: RouteRequest) -> RouteResponse:
        prompt = _Prompt(request)
        serving = cluster.engines.serving(request.model) if request.model else dict.fromkeys(cluster.engines.all(), "")
        if request.model and not serving:
            raise unknown_model(request.model, cluster.engines.names())
        alike: dict[tuple[bytes, str], list[ClusterEngine]] = defaultdict(list)
        for engine, adapter in serving.items():
            if engine.plays(request.role):
                alike[engine.layout, adapter].append(engine)
        candidates = [
            candidate
            for (_, adapter), engines in alike.items()
            for candidate in _candidates(cluster, engines, prompt, adapter)
        ]
        ranking = self._router.rank(candidates, prompt.tokens)
        # A gateway can send nothing to an engine without an address, so such a one is chosen only if all are so.
        ranking.sort(key=lambda ranked: not _engine(ranked).has_url)
        if ranking and request.model and not request.dry_run:
            self._router.routed(ranking[0], prompt.tokens)
            self._warm(cluster, ranking[0], prompt)
        return RouteResponse(engines=[_described(cluster, ranked) for ranked in ranking[: request.limit or None]])

    def _warm(self, cluster: Cluster, chosen: Ranked, prompt: "_Prompt") -> None:
        _, hashes, chunk_tokens, host_tokens, disk_tokens, peer_tokens, _ = chosen.candidate
        if disk_tokens or peer_tokens > chosen.pending_tokens:
            engine, chunks = _engine(chosen), (host_tokens + disk_tokens + peer_tokens) // chunk_tokens
            packed = b"".join(cast(list[bytes], hashes[:chunks]))
            prefix = HashedPrefix(model=engine.status.model, hashes=packed, tenant=prompt.tenant)
            for name in set(engine.rank_nodes):
                self._prefetch(cluster.nodes[name], prefix)


class _Prompt:
    """A request's tokens or hashes, checked."""

    def __init__(self, request: RouteRequest) -> None:
        check_name("model", request.model)
        if request.role not in Role.values():
            raise InvalidRequest(f"{request.role} is not a role; give BOTH, PREFILL or DECODE, or leave it out")
        if request.hashes and (request.tokens or not request.chunk_tokens):
            raise InvalidRequest("give either tokens, or hashes with their chunk_tokens")
        if len(request.tenant) not in (0, TENANT_BYTES):
            raise InvalidRequest(f"tenant has {len(request.tenant)} bytes; give {TENANT_BYTES}")
        self._request, self._hashes = request, request.hashes
        self._ids = as_tokens(np.array(request.tokens, np.uint32))
        self.tenant = request.tenant or tenant_of(request.salt)
        self.tokens = len(self._ids) or count_hashes(self._hashes) * request.chunk_tokens
        if self.tokens > MAX_TOKENS:
            raise InvalidRequest(f"the hashes stand for {self.tokens} tokens; the limit is {MAX_TOKENS}")

    def hashes(self, chunk_tokens: int, adapter: str, most_chunks: int) -> bytes:
        """Empty if the request must go by load alone."""
        request = self._request
        if request.media or not request.model:
            return b""
        if not self._hashes:
            ids = self._ids[: most_chunks * chunk_tokens]
            return hash_tokens(ids, chunk_tokens, salt=request.salt, adapter=adapter).hashes
        # The hash at a position does not depend on the chunk size, so a finer sampling holds every coarser one.
        step, rest = divmod(chunk_tokens, request.chunk_tokens)
        if rest:
            return b""
        return np.frombuffer(self._hashes, f"V{HASH_BYTES}")[step - 1 :: step][:most_chunks].tobytes()


def _candidates(cluster: Cluster, engines: list[ClusterEngine], prompt: _Prompt, adapter: str) -> list[Candidate]:
    """For engines that share a layout."""
    model = engines[0].status.model
    chunk_tokens = model.chunk_tokens
    packed = prompt.hashes(chunk_tokens, adapter, min(MAX_ROUTED_CHUNKS, MAX_KEYS // model.world // len(model.groups)))
    cached = np.zeros((len(engines), 3), np.intp)
    if packed:
        rank_holders = np.array([[cluster.nodes[name].holder for name in engine.rank_nodes] for engine in engines])
        cached = cached_chunks(cluster.placement, model, packed, rank_holders) * chunk_tokens
    hashes = split_hashes(packed)
    return [
        Candidate(engine, hashes, chunk_tokens, host, disk, peer, engine.status.tokens)
        for engine, (host, disk, peer) in zip(engines, cached.tolist(), strict=True)
    ]


def _engine(ranked: Ranked) -> ClusterEngine:
    return cast(ClusterEngine, ranked.candidate.engine)


def _described(cluster: Cluster, ranked: Ranked) -> RankedEngine:
    engine, candidate = _engine(ranked), ranked.candidate
    node = cluster.nodes[engine.rank_nodes[0]]
    return RankedEngine(
        status=engine.status,
        node=node.name,
        address=node.address,
        host_tokens=candidate.host_tokens,
        disk_tokens=candidate.disk_tokens,
        peer_tokens=candidate.peer_tokens,
        pending_tokens=ranked.pending_tokens,
        cost=ranked.cost,
    )
