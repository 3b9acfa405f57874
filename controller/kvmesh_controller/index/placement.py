"""The placement index: for each chunk, its holders and their tiers."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from kvmesh_api.v1.model_pb2 import HOST
from kvmesh_controller.index.holder_sets import HolderSets
from kvmesh_controller.index.table import Ids, Table, Values

Tiers: TypeAlias = npt.NDArray[np.uint8]
Holders: TypeAlias = npt.NDArray[np.intp]

MAX_SETS = 4096
"""One answer tells this many sets of holders apart. Later chunks with yet other holders are given as absent."""

_TIER_BITS = 2


class Sighting(NamedTuple):
    """Where some chunks are: chunk i is in `tiers[rows[i], j]` of the j-th holder asked about. 0 is absent."""

    tiers: Tiers
    rows: npt.NDArray[np.intp]


class Placement:
    """A holder is a small number that stands for one life of one node."""

    def __init__(self) -> None:
        self._table = Table()
        self._sets = HolderSets()
        self._chunks: dict[int, int] = {}
        self._live: Holders | None = None
        self._gone: list[int] = []
        self._free: list[int] = []
        self.holder_limit = 0
        """Every holder is below this."""

    def __len__(self) -> int:
        """Placements: a chunk counts once for each of its holders."""
        return sum(self._chunks.values())

    @property
    def holders(self) -> Holders:
        if self._live is None:
            self._live = np.array(list(self._chunks), np.intp)
        return self._live

    @property
    def entries(self) -> tuple[int, int]:
        """The distinct chunks and sets of holders that take up memory."""
        return len(self._table), len(self._sets)

    def add_holder(self) -> int:
        if not self._free:
            self._free.append(self.holder_limit)
            self.holder_limit += 1
        holder = self._free.pop()
        self._chunks[holder], self._live = 0, None
        return holder

    def remove_holder(self, holder: int) -> None:
        """Its placements vanish now, and `sweep` frees their memory later."""
        del self._chunks[holder]
        self._gone.append(holder)
        self._live = None

    def update(self, holder: int, ids: Ids, tiers: Tiers) -> None:
        """Set a holder's tier for each id: HOST, DISK, or 0 for absent. If an id is repeated, the last counts."""
        ids = _nonzero(ids)
        ordered = np.sort(ids)
        if (ordered[1:] == ordered[:-1]).any():
            ids, last = np.unique(ids[::-1], return_index=True)
            tiers = tiers[::-1][last]

        def step(sets: Values) -> Values:
            moves = sets.astype(np.int64) << _TIER_BITS | tiers
            distinct, counts = np.unique(moves, return_counts=True)
            targets = []
            for move, chunks in zip(distinct.tolist(), counts.tolist(), strict=True):
                target, gained = self._sets.step(move >> _TIER_BITS, holder, move % (1 << _TIER_BITS), chunks)
                self._chunks[holder] += gained * chunks
                targets.append(target)
            return np.array(targets, np.uint32)[np.searchsorted(distinct, moves)]

        self._table.update(ids, step)

    def find(self, ids: Ids, holders: Holders) -> Sighting:
        sets = self._table.get(_nonzero(ids))
        distinct, first = np.unique(sets, return_index=True)
        if len(distinct) > MAX_SETS:
            sets[np.sort(first)[MAX_SETS] :] = 0
            distinct = np.unique(sets)
        # Holders that were not asked about share a last column, which is then cut off.
        columns = np.full(self.holder_limit, len(holders))
        columns[holders] = np.arange(len(holders))
        rows, words = self._sets.words(distinct.tolist())
        tiers = np.zeros((len(distinct), len(holders) + 1), np.uint8)
        tiers.reshape(-1)[rows * tiers.shape[1] + columns.take(words >> 1)] = HOST + (words & 1)
        return Sighting(tiers[:, :-1], np.searchsorted(distinct, sets))

    def sweep(self) -> Iterator[None]:
        """Free what removed holders left behind, in short steps. Run one sweep at a time, and to its end."""
        gone, self._gone = self._gone, []
        if not gone:
            return
        emptied: list[int] = []
        yield from self._sets.strip(gone, emptied)
        if emptied:
            yield from self._table.discard(emptied)
        for number in emptied:
            self._sets.release(number)
        self._free += gone


def _nonzero(ids: Ids) -> Ids:
    """The table keeps 0 for empty slots. One more collision in 2**64 does no harm."""
    return np.maximum(ids, np.uint64(1))
