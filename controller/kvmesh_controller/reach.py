"""How much of a prefix each engine can load, and from where. No I/O."""

import numpy as np
import numpy.typing as npt

from kvmesh_api.keys import namespace_digests, placement_ids, trailing_chunks
from kvmesh_api.v1.model_pb2 import DISK, HOST, PEER, Model
from kvmesh_controller.index.placement import Holders, Placement, Sighting, Tiers

_MISSING = PEER + 1
"""With it, the tiers are in order from best to worst."""


def cached_chunks(placement: Placement, model: Model, hashes: bytes, rank_holders: Holders) -> npt.NDArray[np.intp]:
    """For each engine, the leading chunks that it can load: [in host memory, on disk, from peers].

    `rank_holders[engine, rank]` is the node beside that rank. A chunk counts in the worst tier that any rank and layer
    group needs it from.
    """
    holders = placement.holders
    sightings = [placement.find(placement_ids(namespace, hashes), holders) for namespace in namespace_digests(model)]
    columns = np.zeros(placement.holder_limit, np.intp)
    columns[holders] = np.arange(len(holders))
    rank_columns = columns[rank_holders]
    # In a large cluster most engines' nodes have none of the prefix, and one answer does for them all.
    has_some = np.logical_or.reduce([sighting.tiers.any(axis=0) for sighting in sightings])
    kinds = np.where(has_some[rank_columns].any(axis=1), np.arange(len(rank_columns)), -1)
    _, examples, kind_of = np.unique(kinds, return_index=True, return_inverse=True)
    groups = [
        np.maximum.reduce([_as_seen_from(one, rank_columns[examples, rank]) for rank, one in enumerate(by_rank)])
        for by_rank in (sightings[group :: len(model.groups)] for group in range(len(model.groups)))
    ]
    return _count_by_tier(model, groups)[kind_of]


def _as_seen_from(sighting: Sighting, columns: Holders) -> Tiers:
    """Where each of these holders would get each chunk."""
    elsewhere = np.where(sighting.tiers.any(axis=1), PEER, _MISSING).astype(np.uint8)
    own = sighting.tiers.T[columns]
    return np.where(own, own, elsewhere).take(sighting.rows, axis=1)


def _count_by_tier(model: Model, groups: list[Tiers]) -> npt.NDArray[np.intp]:
    windows = [trailing_chunks(group, model.chunk_tokens) for group in model.groups]
    usable = np.logical_and.reduce([_usable(tiers, window) for tiers, window in zip(groups, windows, strict=True)])
    chunks = usable.shape[1]
    lengths = np.where(usable.any(axis=1), chunks - usable[:, ::-1].argmax(axis=1), 0)[:, None]
    positions = np.arange(chunks)
    worst = np.full(usable.shape, HOST, np.uint8)
    for tiers, window in zip(groups, windows, strict=True):
        np.maximum(worst, tiers if window is None else tiers * (positions >= lengths - window), out=worst)
    worst *= positions < lengths
    return np.stack([np.count_nonzero(worst == tier, axis=1) for tier in (HOST, DISK, PEER)], axis=1)


def _usable(tiers: Tiers, window: int | None) -> npt.NDArray[np.bool_]:
    """Whether a hit can end with each chunk: the last `window` chunks, or else all, must be somewhere."""
    if window is None:
        return np.logical_and.accumulate(tiers != _MISSING, axis=1)
    missing = np.cumsum(tiers == _MISSING, axis=1, dtype=np.int32)
    missing[:, window:] -= missing[:, :-window].copy()
    return np.equal(missing, 0)
