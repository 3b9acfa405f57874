"""Copying the runs of many planes in one NumPy call, which holds no GIL and calls memcpy for each.

The trick is an array laid over the whole stretch of address space in which some tensors lie. Only the rows that are
indexed get touched, so the unmapped holes between the tensors do no harm.
"""

import ctypes
import itertools
import math
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from kvmesh_ops import virtual_memory
from kvmesh_ops.layers import Layer
from kvmesh_ops.planes import Planes
from kvmesh_ops.spans import Band, Int64s

Bytes = NDArray[np.uint8]

# memcpy is slow on rows shorter than this.
_SHORTEST_ROW_BYTES = 256
# Each call must win the GIL back. A call for each tensor beats short rows from the first size, and any from the second.
_BEARABLE_CALL_BYTES = 64 << 10
_AMPLE_CALL_BYTES = 512 << 10
# What we may pass through the processor's cache at a time.
_CACHED_BYTES = 256 << 10
# NumPy assigns short runs faster as single items, but then keeps the GIL for up to 500 of them.
_LONGEST_ITEM_BYTES = 2048
# Keeps the nominal size of overlapping rows within what NumPy can count.
_MAX_NOMINAL_BYTES = 1 << 62


class Window(Band):
    """A band, with arrays over the addresses that it covers.

    Indexing can pick runs that start anywhere, so a scatter is one assignment. But only `take` gathers into memory
    of our choice, and it needs rows that do not overlap; so a gather depends on how the tensors happen to be aligned.
    """

    def __init__(self, planes: Planes, positions: range) -> None:
        super().__init__(planes, positions)
        self._low, self._high = _bounds(self.layers)
        self._row_bytes = _row_bytes(self.layers)
        starts = (self._high - self._low - self.run_bytes) // self._row_bytes + 1
        self._runs = virtual_memory.view(self._low, [starts, self.run_bytes], [self._row_bytes, 1])
        self._rows = lru_cache(maxsize=1024)(partial(_rows_between, self._low, self._high))

    def scatter(self, addresses: Int64s, source: Bytes) -> None:
        if len(addresses) == 1:
            ctypes.memmove(int(addresses[0]), source.ctypes.data, len(source))
            return
        starts = (addresses - self._low) // self._row_bytes
        if self.run_bytes <= _LONGEST_ITEM_BYTES:
            item = np.dtype((np.void, self.run_bytes))
            self._runs.view(item)[:, 0][starts] = source.view(item)
        else:
            self._runs[starts] = source.reshape(-1, self.run_bytes)

    def gather(self, addresses: Int64s, target: Bytes) -> None:
        if len(addresses) == 1:
            ctypes.memmove(target.ctypes.data, int(addresses[0]), len(target))
            return
        offsets, runs = addresses - self._low, target.reshape(-1, self.run_bytes)
        rows = offsets // self.run_bytes
        if self._row_bytes == self.run_bytes:
            self._rows(0, self.run_bytes).take(rows, 0, runs, "clip")  # the default mode would copy twice
            return
        phases = offsets - rows * self.run_bytes
        changes = np.flatnonzero(phases[1:] != phases[:-1]) + 1
        rows_are_long = self._row_bytes >= _SHORTEST_ROW_BYTES
        if len(changes) * (_AMPLE_CALL_BYTES if rows_are_long else _BEARABLE_CALL_BYTES) <= len(target):
            self._gather_whole_runs(rows, phases, changes, runs)
        elif rows_are_long:
            self._gather_rows(offsets // self._row_bytes, runs)
        else:
            for some in _slices(len(runs), _CACHED_BYTES // self.run_bytes):
                runs[some] = self._runs[offsets[some] // self._row_bytes]

    def _gather_whole_runs(self, rows: Int64s, phases: Int64s, changes: Int64s, runs: Bytes) -> None:
        """One call for each stretch of runs that are a whole number of runs apart, as one tensor's usually are."""
        for start, stop in itertools.pairwise([0, *changes.tolist(), len(runs)]):
            source = self._rows(phases.item(start), self.run_bytes)
            source.take(rows[start:stop], 0, runs[start:stop], "clip")

    def _gather_rows(self, first_rows: Int64s, runs: Bytes) -> None:
        within = np.arange(self.run_bytes // self._row_bytes)
        for some in _slices(len(runs), _CACHED_BYTES // within.nbytes):
            rows = first_rows[some, None] + within
            self._rows(0, self._row_bytes).take(rows, 0, runs[some].reshape(*rows.shape, -1), "clip")


def windows_of(planes: Planes, positions: range, arena_address: int) -> list[Window]:
    """As few as cover the layers."""
    windows = []
    start = positions.start
    for stop in range(positions.start + 1, positions.stop + 1):
        if stop == positions.stop or not _fit_one_window(planes.layers[start : stop + 1], arena_address):
            windows.append(Window(planes, range(start, stop)))
            start = stop
    return windows


def _fit_one_window(layers: Sequence[Layer], arena_address: int) -> bool:
    run_bytes = layers[0].run_bytes
    low, high = _bounds(layers)
    # NumPy copies twice between arrays that seem to overlap, so a window must not reach across the arena.
    if layers[-1].run_bytes != run_bytes or low < arena_address < high:
        return False
    return (high - low) // _row_bytes(layers) * run_bytes <= _MAX_NOMINAL_BYTES


def _rows_between(low: int, high: int, phase: int, row_bytes: int) -> Bytes:
    return virtual_memory.view(low + phase, [(high - low - phase) // row_bytes, row_bytes])


def _slices(count: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def _bounds(layers: Sequence[Layer]) -> tuple[int, int]:
    lows, highs = zip(*(layer.bounds for layer in layers), strict=True)
    return min(lows), max(highs)


def _row_bytes(layers: Sequence[Layer]) -> int:
    """The longest row such that every run is made of whole rows."""
    origin = layers[0].bounds[0]
    return math.gcd(*(math.gcd(layer.grain_bytes, layer.bounds[0] - origin) for layer in layers))
