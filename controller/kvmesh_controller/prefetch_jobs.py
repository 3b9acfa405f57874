"""Prefetches that span nodes. A job's id lists the nodes' own jobs, so any replica can read it, and none keeps it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

from kvmesh_api.errors import NotFound
from kvmesh_api.hashes import hash_tokens
from kvmesh_api.v1.admin_pb2 import HashedPrefix, PrefetchRequest
from kvmesh_controller.cluster import Cluster, Node

_MAX_ID_LENGTH = 1 << 20
_MAX_PARTS = 1 << 14


class Part(NamedTuple):
    node: str
    job_id: str
    """Empty if it never started."""


def job_id_of(parts: Iterable[Part]) -> str:
    return ",".join(f"{part.job_id}@{quote(part.node, safe='')}" for part in parts)


def parts_of(job_id: str) -> list[Part]:
    if len(job_id) > _MAX_ID_LENGTH or job_id.count(",") >= _MAX_PARTS:
        raise unknown_job(job_id)
    pieces = [piece.partition("@") for piece in dict.fromkeys(job_id.split(","))]
    if not all(node for _, _, node in pieces):
        raise unknown_job(job_id)
    return [Part(unquote(node), own_id) for own_id, _, node in pieces]


def unknown_job(job_id: str) -> NotFound:
    return NotFound(f"there is no job {job_id[:100]!r}: it has expired, or no controller started it")


def prefetch_calls(
    cluster: Cluster, nodes: Sequence[Node], request: PrefetchRequest
) -> list[tuple[Node, PrefetchRequest]]:
    """A node that has never seen the model is told its layouts, so that a new node can be warmed before any engine."""
    strangers = {node.name for node in nodes if all(model.name != request.model for model in node.models)}
    layouts = [model for model in cluster.layouts(request.model) if request.world_size in (0, model.world)]
    told = []
    for model in layouts if strangers and not request.HasField("hashed") else ():
        prefix = hash_tokens(request.tokens, model.chunk_tokens, salt=request.salt, adapter=request.adapter)
        hashed = HashedPrefix(model=model, hashes=prefix.hashes, tenant=prefix.tenant)
        told.append(PrefetchRequest(hashed=hashed, source=request.source, target=request.target))
    return [(node, one) for node in nodes for one in (told if told and node.name in strangers else [request])]
