"""A hash table from 64-bit ids to 32-bit values that works on whole batches, and grows without pauses."""

import mmap
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Ids: TypeAlias = npt.NDArray[np.uint64]
Values: TypeAlias = npt.NDArray[np.uint32]
_Positions: TypeAlias = npt.NDArray[np.intp]

_SLOTS = 16
_MEAN_LOAD = 5
"""Ids a bucket. One that is about to be split has up to twice as many, and seldom more than it has slots for."""
_FIRST_BUCKETS = 256
_SPLIT_BUCKETS = 32
_SCAN_BUCKETS = 4096
_SCAN_SPILLED = 256
_FIND_IDS = 1 << 14
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Table:
    """Linear hashing: it grows by splitting a few buckets at a time, so no step moves more than a batch of ids.

    A bucket is a row of slots, which one comparison searches for a whole batch. What does not fit in its row spills
    into a dict. No id may be 0, and the value 0 means absent.
    """

    def __init__(self) -> None:
        self._count = 0
        self._buckets = self._round = _FIRST_BUCKETS
        self._spilled: dict[int, int] = {}
        self._memory = [mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) for _ in ("ids", "values")]
        self._reserve(2 * self._round)

    def __len__(self) -> int:
        return self._count

    def get(self, ids: Ids) -> Values:
        if len(ids) <= _FIND_IDS:
            return self._find(ids)[1]
        return np.concatenate([self._find(ids[at : at + _FIND_IDS])[1] for at in range(0, len(ids), _FIND_IDS)])

    def update(self, ids: Ids, change: Callable[[Values], Values]) -> None:
        """Replace the values of distinct ids with `change` of them."""
        slots, old = self._find(ids)
        new = change(old)
        in_rows, was, stays = slots >= 0, old != 0, new != 0
        self._values[slots[in_rows]] = new[in_rows]
        self._ids[slots[in_rows & ~stays]] = 0
        for at in np.flatnonzero(was & ~in_rows).tolist():
            del self._spilled[int(ids[at])]
        self._count += int(np.count_nonzero(stays)) - int(np.count_nonzero(was))
        while self._count > (self._buckets + _SPLIT_BUCKETS) * _MEAN_LOAD:
            self._split()
        homeless = stays & ~in_rows
        self._insert(ids[homeless], new[homeless])

    def discard(self, values: list[int]) -> Iterator[None]:
        """Remove every id that has one of these values, a step at a time. No id may be given one meanwhile."""
        unwanted = np.zeros(max(values) + 2, bool)
        unwanted[values] = True
        start = 0
        # A split only moves ids to the end, so one pass meets them all.
        while start < self._buckets * _SLOTS:
            end = min(start + _SCAN_BUCKETS * _SLOTS, self._buckets * _SLOTS)
            slots = start + np.flatnonzero(unwanted.take(self._values[start:end], mode="clip"))
            self._ids[slots] = self._values[slots] = 0
            self._count -= len(slots)
            start = end
            yield
        # This also gives the spilled ids that stay another try at a slot.
        spilled = list(self._spilled)
        for start in range(0, len(spilled), _SCAN_SPILLED):
            ids = np.array(spilled[start : start + _SCAN_SPILLED], np.uint64)
            self.update(ids, lambda old: old * ~unwanted.take(old, mode="clip"))
            yield

    def _buckets_of(self, ids: Ids) -> _Positions:
        buckets = ((ids * _MIX) >> np.uint64(32)).view(np.intp) & (2 * self._round - 1)
        return np.where(buckets < self._buckets, buckets, buckets - self._round)

    def _find(self, ids: Ids) -> tuple[_Positions, Values]:
        """Each id's slot, or -1 if it has none, and its value."""
        buckets = self._buckets_of(ids)
        found, columns = np.divmod(np.flatnonzero(self._rows(buckets) == ids[:, None]), _SLOTS)
        slots, values = np.full(len(ids), -1), np.zeros(len(ids), np.uint32)
        slots[found] = buckets[found] * _SLOTS + columns
        values[found] = self._values[slots[found]]
        if self._spilled and len(found) < len(ids):
            for one in self._spilled.keys() & ids[slots < 0].tolist():
                values[ids == one] = self._spilled[one]
        return slots, values

    def _insert(self, ids: Ids, values: Values) -> None:
        buckets = self._buckets_of(ids)
        while len(ids):
            slots = buckets * _SLOTS + (self._rows(buckets) == 0).argmax(axis=1)
            room = self._ids[slots] == 0
            if not room.all():
                self._spilled.update(zip(ids[~room].tolist(), values[~room].tolist(), strict=True))
            # Several ids may want one slot. One of them gets it, and the rest try again.
            self._ids[slots[room]] = ids[room]
            placed = self._ids[slots] == ids
            self._values[slots[placed]] = values[placed]
            again = room & ~placed
            ids, values, buckets = ids[again], values[again], buckets[again]

    def _split(self) -> None:
        first = self._buckets - self._round
        wanted = self._count // _MEAN_LOAD - self._buckets
        count = min(wanted, self._round - first)
        start = first * _SLOTS
        hashes = (self._ids[start : start + count * _SLOTS] * _MIX) >> np.uint64(32)
        moving = start + np.flatnonzero(hashes & np.uint64(self._round))
        for column in (self._ids, self._values):
            column[moving + self._round * _SLOTS] = column[moving]
            column[moving] = 0
        del column
        self._buckets += count
        if self._buckets == 2 * self._round:
            self._round *= 2
            del self._ids, self._values
            self._reserve(2 * self._round)

    def _rows(self, buckets: _Positions) -> Ids:
        return self._ids.reshape(-1, _SLOTS).take(buckets, axis=0)

    def _reserve(self, buckets: int) -> None:
        """The kernel moves the mappings without copying them, and backs a page only once it is used."""
        ids, values = self._memory
        ids.resize(buckets * _SLOTS * 8)
        values.resize(buckets * _SLOTS * 4)
        self._ids: Ids = np.frombuffer(ids, np.uint64)
        self._values: Values = np.frombuffer(values, np.uint32)
