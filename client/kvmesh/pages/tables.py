"""Checks a call's block ids, and arranges them by chunk."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from kvmesh.pages.groups import PagedGroup
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.hashes import off_torch
from kvmesh_api.keys import needed_chunks, needs_whole_prefix
from kvmesh_api.limits import MAX_TOKENS

BlockIds: TypeAlias = Sequence[int | None] | npt.NDArray[Any] | Any

_ABSENT = -1


class Table(NamedTuple):
    """What a transfer moves in one layer group."""

    blocks: npt.NDArray[np.int64]
    """A row for each chunk. -1 is a block that is left alone."""
    wanted: npt.NDArray[np.bool_]
    """Whether each chunk is moved."""

    def slots(self, block_tokens: int) -> npt.NDArray[np.int64]:
        ids = self.blocks[self.wanted]
        return (ids[ids >= 0, None] * block_tokens + np.arange(block_tokens)).ravel()


def store_table(group: PagedGroup, block_ids: BlockIds, chunk_tokens: int, tokens: int, skip_tokens: int) -> Table:
    """The chunks from `skip_tokens` on that have all their blocks. A last, partial one may lack unneeded ones."""
    ids = _checked(group, block_ids, tokens, -(-skip_tokens // chunk_tokens) * chunk_tokens)
    blocks = _by_chunk(group, ids, chunk_tokens)
    wanted: npt.NDArray[np.bool_] = np.all(blocks >= 0, axis=1)
    if tokens % chunk_tokens:
        block_tokens = group.spec.block_tokens
        first = max(
            needed_chunks(group.spec, block_tokens, tokens).start, (tokens - tokens % chunk_tokens) // block_tokens
        )
        wanted[-1] = (ids[first:] >= 0).all()
    return Table(blocks, wanted)


def load_table(group: PagedGroup, block_ids: BlockIds, chunk_tokens: int, tokens: int, skip_tokens: int) -> Table:
    """The chunks that the group needs in order to go on after `tokens`, and that have a block to fill."""
    blocks = _by_chunk(group, _checked(group, block_ids, tokens, skip_tokens), chunk_tokens)
    wanted: npt.NDArray[np.bool_] = np.any(blocks >= 0, axis=1)
    wanted[: needed_chunks(group.spec, chunk_tokens, tokens).start] = False
    return Table(blocks, wanted)


def _checked(group: PagedGroup, block_ids: BlockIds, tokens: int, skip_tokens: int) -> npt.NDArray[np.int64]:
    """The ids that hold `tokens`, with -1 for those that are absent or skipped."""
    block_tokens, what = (
        group.spec.block_tokens,
        f"block ids of {group.spec.name!r}" if group.spec.name else "block ids",
    )
    ids, present = _as_array(what, block_ids)
    if len(ids) < (needed := -(-tokens // block_tokens)):
        raise InvalidRequest(f"too few {what}: {tokens} tokens fill {needed} blocks, and {len(ids)} were given")
    given = np.sort(ids[present])
    if len(given) and group.names and not 0 <= given[0] <= given[-1] < group.planes.blocks:
        wrong = given[0] if given[0] < 0 else given[-1]
        raise InvalidRequest(f"block id {wrong} is out of range; the {what} run from 0 to {group.planes.blocks - 1}")
    if len(repeated := given[1:][given[1:] == given[:-1]]):
        raise InvalidRequest(f"block id {repeated[0]} is repeated among the {what}; each block holds its own tokens")
    first = skip_tokens // block_tokens if skip_tokens < tokens else needed
    if needs_whole_prefix(group.spec) and not present[first:needed].all():
        raise InvalidRequest(f"the {what} have a None past skip_tokens; only a window or a state may lack blocks")
    ids = np.where(present[:needed], ids[:needed], _ABSENT)
    ids[:first] = _ABSENT
    return ids


def _as_array(what: str, block_ids: BlockIds) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.bool_]]:
    block_ids = off_torch(what, block_ids)
    if not isinstance(block_ids, Sequence | np.ndarray) or isinstance(block_ids, str | bytes):
        raise InvalidRequest(f"the {what} must be a list, array or tensor, not {type(block_ids).__name__}")
    try:
        if len(block_ids) > MAX_TOKENS:
            raise InvalidRequest(f"{len(block_ids)} {what} are more than the limit of {MAX_TOKENS}")
        ids = np.asarray(block_ids)
        present = np.ones(len(ids), bool)
        if ids.dtype == object:
            present = np.array([one is not None for one in ids])
            ids = np.array([0 if one is None else one for one in ids])
    except (TypeError, ValueError):
        raise InvalidRequest(f"the {what} must be a flat list of integers") from None
    if len(ids) and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
        raise InvalidRequest(f"the {what} must be a flat list of integers, not {ids.dtype} of shape {ids.shape}")
    return ids.astype(np.int64, copy=False), present


def _by_chunk(group: PagedGroup, ids: npt.NDArray[np.int64], chunk_tokens: int) -> npt.NDArray[np.int64]:
    width = chunk_tokens // group.spec.block_tokens
    chunks = -(-len(ids) // width)
    if group.spec.state:
        return ids[np.minimum(np.arange(1, chunks + 1) * width, len(ids)) - 1, None]
    blocks = np.full((chunks, width), _ABSENT)
    blocks.ravel()[: len(ids)] = ids
    return blocks
