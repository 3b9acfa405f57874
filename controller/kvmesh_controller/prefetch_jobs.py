"""Prefetches that span nodes. A job's id lists the nodes' own jobs, so any replica can read it, and none keeps it."""

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, unquote

from kvmesh_api.errors import NotFound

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
