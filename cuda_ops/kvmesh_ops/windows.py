"""Copying the runs of many planes in one NumPy call, which holds no GIL and calls memcpy for each.

The trick is an array laid over the whole stretch of address space in which some tensors lie. Only the rows that are
indexed get touched, so the unmapped holes between the tensors do no harm.
"""

import ctypes
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvmesh_ops import virtual_memory
from kvmesh_ops.layers import Layer
from kvmesh_ops.planes import Planes
from kvmesh_ops.spans import Band, Int64s

# Each call must win the GIL back, so shorter rows are the lesser evil until a layer gives a call this much.
_WORTH_A_CALL_BYTES = 512 << 10
# With rows shorter than this, it is quicker to gather whole runs into the processor's cache and copy them on.
_SHORTEST_ROW_BYTES = 64
_CACHED_BYTES = 256 << 10
# Keeps the nominal size of overlapping rows within what NumPy can count.
_MAX_NOMINAL_BYTES = 1 << 62


class Window(Band):
    """A band, with arrays over the addresses that it covers."""

    def __init__(self, planes: Planes, positions: range) -> None:
        super().__init__(planes, positions)
        self._low, high = _bounds(self.layers)
        self._row_bytes = row_bytes = _row_bytes(self.layers)
        self._rows_of_run = np.arange(self.run_bytes // row_bytes)
        # np.take alone can gather into given memory, and it needs rows that do not overlap. Indexing does not.
        self._rows = virtual_memory.view(self._low, [(high - self._low) // row_bytes, row_bytes])
        starts = (high - self._low - self.run_bytes) // row_bytes + 1
        self._runs = virtual_memory.view(self._low, [starts, self.run_bytes], [row_bytes, 1])

    def gather(self, addresses: Int64s, target: NDArray[np.uint8]) -> None:
        if len(addresses) == 1:
            ctypes.memmove(target.ctypes.data, int(addresses[0]), len(target))
            return
        firsts = (addresses - self._low) // self._row_bytes
        runs = target.reshape(-1, self.run_bytes)
        if self._row_bytes == self.run_bytes:
            self._rows.take(firsts, 0, runs, "clip")  # the default mode would copy twice
        elif self._row_bytes >= _SHORTEST_ROW_BYTES:
            for some in _slices(len(runs), _CACHED_BYTES // self._rows_of_run.nbytes):
                rows = firsts[some, None] + self._rows_of_run
                self._rows.take(rows, 0, runs[some].reshape(*rows.shape, -1), "clip")
        else:
            for some in _slices(len(runs), _CACHED_BYTES // self.run_bytes):
                runs[some] = self._runs[firsts[some]]

    def scatter(self, addresses: Int64s, source: NDArray[np.uint8]) -> None:
        if len(addresses) == 1:
            ctypes.memmove(int(addresses[0]), source.ctypes.data, len(source))
            return
        self._runs[(addresses - self._low) // self._row_bytes] = source.reshape(-1, self.run_bytes)


def windows_of(planes: Planes, positions: range, arena_address: int, gathered_blocks: int) -> list[Window]:
    """As few windows as cover the layers and stay quick. `gathered_blocks` is a chunk's, or 0 for a scatter."""
    windows = []
    start = positions.start
    for stop in range(positions.start + 1, positions.stop + 1):
        if stop == positions.stop or not _belong_together(
            planes.layers[start : stop + 1], arena_address, gathered_blocks
        ):
            windows.append(Window(planes, range(start, stop)))
            start = stop
    return windows


def _belong_together(layers: Sequence[Layer], arena_address: int, gathered_blocks: int) -> bool:
    last = layers[-1]
    low, high = _bounds(layers)
    row_bytes = _row_bytes(layers)
    # NumPy copies twice between arrays that seem to overlap, so a window must not reach across the arena.
    if last.run_bytes != layers[0].run_bytes or low < arena_address < high:
        return False
    if (high - low) // row_bytes * last.run_bytes > _MAX_NOMINAL_BYTES:
        return False
    return row_bytes == last.grain_bytes or last.block_bytes * gathered_blocks < _WORTH_A_CALL_BYTES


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
