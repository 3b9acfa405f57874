"""How much of a prefix each engine can load, and from where. No I/O."""

import numpy as np
import numpy.typing as npt

from kvmesh_api.keys import namespace_digests, placement_ids, trailing_chunks
from kvmesh_api.v1.model_pb2 import DISK, HOST, PEER, Model
from kvmesh_controller.index.placement import Holders, Placement, Tiers

_MISSING = PEER + 1
"""With it, the tiers are in order from best to worst."""


def cached_chunks(placement: Placement, model: Model, hashes: bytes, rank_holders: Holders) -> npt.NDArray[np.intp]:
    """For each engine, the leading chunks that it can load: [in host memory, on disk, from peers].

    `rank_holders[engine, rank]` is the node beside that rank. A chunk counts in the worst tier that any rank and layer
    group needs it from.
    """
    groups = _tiers_by_group(placement, model, hashes, rank_holders)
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


def _tiers_by_group(placement: Placement, model: Model, hashes: bytes, rank_holders: Holders) -> list[Tiers]:
    """For each layer group, the worst tier over the ranks, by engine and chunk."""
    holders = placement.holders
    columns = np.zeros(placement.holder_limit, np.intp)
    columns[holders] = np.arange(len(holders))
    groups: dict[int, Tiers] = {}
    for position, namespace in enumerate(namespace_digests(model)):
        rank, group = divmod(position, len(model.groups))
        tiers, rows = placement.find(placement_ids(namespace, hashes), holders)
        elsewhere = np.where(tiers.any(axis=1), PEER, _MISSING).astype(np.uint8)
        own = tiers.T[columns[rank_holders[:, rank]]]
        seen = np.where(own, own, elsewhere).take(rows, axis=1)
        groups[group] = np.maximum(groups[group], seen) if rank else seen
    return list(groups.values())


def _usable(tiers: Tiers, window: int | None) -> npt.NDArray[np.bool_]:
    """Whether a hit can end with each chunk: the last `window` chunks, or else all, must be somewhere."""
    if window is None:
        return np.logical_and.accumulate(tiers != _MISSING, axis=1)
    missing = np.cumsum(tiers == _MISSING, axis=1, dtype=np.int32)
    missing[:, window:] -= missing[:, :-window].copy()
    return np.equal(missing, 0)
