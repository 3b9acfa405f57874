"""Prefetches that span nodes. Each is a list of the nodes' own jobs."""

import secrets
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from kvmesh_api.errors import NotFound
from kvmesh_api.hashes import as_tokens, hash_tokens
from kvmesh_api.v1.admin_pb2 import HashedPrefix, PrefetchRequest
from kvmesh_controller.cluster import Cluster, Node

_MAX_JOBS = 256
_JOB_S = 600.0


class Part(NamedTuple):
    node: Node
    job_id: str
    error: str
    """Why it never started, if it did not."""


class PrefetchJobs:
    def __init__(self) -> None:
        self._jobs: OrderedDict[str, tuple[float, list[Part]]] = OrderedDict()

    def add(self, parts: list[Part]) -> str:
        job_id = secrets.token_hex(8)
        self._jobs[job_id] = time.monotonic() + _JOB_S, parts
        if len(self._jobs) > _MAX_JOBS:
            self._jobs.popitem(last=False)
        return job_id

    def parts(self, job_id: str) -> list[Part]:
        deadline, parts = self._jobs.get(job_id, (0.0, []))
        if deadline < time.monotonic():
            raise NotFound(f"there is no job {job_id[:64]!r}: it has expired, or another replica started it")
        return parts


def prefetch_calls(
    cluster: Cluster, nodes: Sequence[Node], request: PrefetchRequest
) -> list[tuple[Node, PrefetchRequest]]:
    """A node that has never seen the model is told its layouts, so that a new node can be warmed before any engine."""
    strangers = {node.name for node in nodes if all(model.name != request.model for model in node.models)}
    layouts = [model for model in cluster.layouts(request.model) if request.world_size in (0, model.world)]
    told = []
    for model in layouts if strangers and not request.HasField("hashed") else ():
        prefix = hash_tokens(as_tokens(request.tokens), model.chunk_tokens, salt=request.salt, adapter=request.adapter)
        hashed = HashedPrefix(model=model, hashes=prefix.hashes, tenant=prefix.tenant)
        told.append(PrefetchRequest(hashed=hashed, source=request.source, target=request.target))
    return [(node, one) for node in nodes for one in (told if told and node.name in strangers else [request])]
