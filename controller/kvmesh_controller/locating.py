"""Answers to Locate. No I/O."""

import numpy as np

from kvmesh_api.errors import InvalidRequest, NotFound
from kvmesh_api.hashes import as_tokens, count_hashes, hash_tokens
from kvmesh_api.keys import NAMESPACE_BYTES, namespace_digests, placement_ids
from kvmesh_api.limits import MAX_GROUPS, MAX_MESSAGE_BYTES, MAX_SHARDS, check_key_count, check_name
from kvmesh_api.v1.controller_pb2 import LocateRequest, LocateResponse
from kvmesh_api.v1.model_pb2 import DISK, HOST, Namespace
from kvmesh_controller.cluster import Cluster
from kvmesh_controller.index.placement import Holders, Sighting, Tiers

HOLDERS_NAMED = 3
"""Of each chunk: enough to stripe over, and to have one left when a peer fails."""

_MAX_ANSWER_BYTES = MAX_MESSAGE_BYTES // 2
_MAX_NAMES_LISTED = 20


class Locator:
    """Names a few holders of each chunk: those with it in memory first, and among equals the one named longest ago."""

    def __init__(self) -> None:
        self._turn = 0
        self._named_at = np.zeros(0, np.int64)

    def locate(self, cluster: Cluster, request: LocateRequest) -> LocateResponse:
        if request.model:
            return _locate_tokens(cluster, request)
        _check(request)
        holders = self._in_turn(cluster, request.node)
        answer = _Answer(cluster)
        for index, namespace in enumerate(request.namespaces if len(holders) else ()):
            sighting = cluster.placement.find(placement_ids(namespace, request.hashes), holders)
            columns = _first_few(sighting.tiers)
            self._named_at[holders[columns]] = self._turn
            if not answer.add(index, sighting, holders, columns):
                break
        return answer.response

    def _in_turn(self, cluster: Cluster, asker: str) -> Holders:
        self._turn += 1
        if (missing := cluster.placement.holder_limit - len(self._named_at)) > 0:
            self._named_at = np.pad(self._named_at, (0, missing))
        holders = cluster.placement.holders
        if node := cluster.nodes.get(asker):
            holders = holders[holders != node.holder]
        return holders[np.argsort(self._named_at[holders], kind="stable")]


class _Answer:
    """A response that stays within the size of a message."""

    def __init__(self, cluster: Cluster) -> None:
        self.response = LocateResponse()
        self._cluster = cluster
        self._room_bytes = _MAX_ANSWER_BYTES

    def add(
        self, index: int, sighting: Sighting, holders: Holders, columns: Holders, description: Namespace | None = None
    ) -> bool:
        """Add the holders in these columns. False if there was no room for them all."""
        each_bytes = len(sighting.rows) + (description.ByteSize() if description else 0)
        fitting = columns[: self._room_bytes // (each_bytes + 1)]
        by_holder = sighting.tiers[:, fitting].T.take(sighting.rows, axis=1)
        for holder, tiers in zip(holders[fitting].tolist(), by_holder, strict=True):
            node = self._cluster.by_holder[holder]
            self._room_bytes -= each_bytes + len(node.name) + len(node.address) + 16
            if self._room_bytes < 0:
                return False
            self.response.holdings.add(
                node=node.name, address=node.address, namespace=index, tiers=tiers.tobytes(), description=description
            )
        return len(fitting) == len(columns)


def unknown_model(name: str, known: list[str]) -> NotFound:
    listed = ", ".join(map(repr, known[:_MAX_NAMES_LISTED])) or "none"
    return NotFound(f"the cluster has no model {name!r}; it has {listed}{', ...' * (len(known) > _MAX_NAMES_LISTED)}")


def _first_few(tiers: Tiers) -> Holders:
    """The columns that are among the first few of some row, with memory before disk."""
    width = tiers.shape[1]
    has = np.concatenate([tiers == HOST, tiers == DISK], axis=1)
    rows, chosen = np.arange(len(has)), np.zeros(2 * width, bool)
    for _ in range(HOLDERS_NAMED):
        first = has.argmax(axis=1)
        chosen[first[has[rows, first]]] = True
        has[rows, first] = False
    return np.flatnonzero(chosen[:width] | chosen[width:])


def _check(request: LocateRequest) -> None:
    if request.tokens:
        raise InvalidRequest("tokens need a model")
    if len(request.namespaces) > MAX_SHARDS * MAX_GROUPS or any(len(n) != NAMESPACE_BYTES for n in request.namespaces):
        raise InvalidRequest(f"give up to {MAX_SHARDS * MAX_GROUPS} namespaces of {NAMESPACE_BYTES} bytes each")
    check_key_count(count_hashes(request.hashes), len(request.namespaces))


def _locate_tokens(cluster: Cluster, request: LocateRequest) -> LocateResponse:
    """For an operator: every holder, under every layout of the model."""
    check_name("model", request.model)
    tokens = as_tokens(request.tokens)
    if not (layouts := cluster.layouts(request.model)):
        raise unknown_model(request.model, cluster.model_names())
    most_chunks = len(tokens) // min(model.chunk_tokens for model in layouts)
    check_key_count(most_chunks, sum(model.world * len(model.groups) for model in layouts))
    holders = np.array([cluster.nodes[name].holder for name in sorted(cluster.nodes)], np.intp)
    answer, index = _Answer(cluster), 0
    for model in layouts:
        hashes = hash_tokens(tokens, model.chunk_tokens, salt=request.salt, adapter=request.adapter).hashes
        for position, namespace in enumerate(namespace_digests(model) if hashes else ()):
            rank, group = divmod(position, len(model.groups))
            sighting = cluster.placement.find(placement_ids(namespace, hashes), holders)
            columns = np.flatnonzero(sighting.tiers.any(axis=0))
            if not answer.add(index, sighting, holders, columns, Namespace(model=model, rank=rank, group=group)):
                raise InvalidRequest("the list of holders would not fit in a message; give fewer tokens")
            index += 1
    return answer.response
