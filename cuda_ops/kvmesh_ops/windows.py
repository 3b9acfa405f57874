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

# Rows shorter than this copy slowly, which is worse than another call once a call moves _WORTH_A_CALL_BYTES.
_QUICK_ROW_BYTES = 256
_WORTH_A_CALL_BYTES = 128 << 10
# Keeps the nominal size of overlapping rows within what NumPy can count.
_MAX_NOMINAL_BYTES = 1 << 62
# Row numbers for one call, few enough to stay in the processor's cache.
_MAX_ROWS = 1 << 15


class Window(Band):
    """A band, with arrays over the addresses that it covers."""

    def __init__(self, planes: Planes, positions: range) -> None:
        super().__init__(planes, positions)
        self._low, high = _bounds(self.layers)
        self._row_bytes = row_bytes = _row_bytes(self.layers)
        # np.take alone can gather into given memory, and it needs rows that do not overlap. Assignment does not.
        self._rows = virtual_memory.view(self._low, [(high - self._low) // row_bytes, row_bytes])
        starts = (high - self._low - self.run_bytes) // row_bytes + 1
        self._runs = virtual_memory.view(self._low, [starts, self.run_bytes], [row_bytes, 1])

    def gather(self, addresses: Int64s, target: NDArray[np.uint8]) -> None:
        if len(addresses) == 1:
            ctypes.memmove(target.ctypes.data, int(addresses[0]), len(target))
            return
        firsts = (addresses - self._low) // self._row_bytes
        rows_per_run = self.run_bytes // self._row_bytes
        runs = target.reshape(-1, rows_per_run, self._row_bytes)
        step = len(firsts) if rows_per_run == 1 else max(_MAX_ROWS // rows_per_run, 1)
        for i in range(0, len(firsts), step):
            rows = np.add.outer(firsts[i : i + step], np.arange(rows_per_run))
            self._rows.take(rows, 0, runs[i : i + step], "clip")  # the default mode would copy twice

    def scatter(self, addresses: Int64s, source: NDArray[np.uint8]) -> None:
        if len(addresses) == 1:
            ctypes.memmove(int(addresses[0]), source.ctypes.data, len(source))
            return
        self._runs[(addresses - self._low) // self._row_bytes] = source.reshape(-1, self.run_bytes)


def windows_of(planes: Planes, positions: range, blocks_per_chunk: int, arena_address: int) -> list[Window]:
    """As few windows as cover the layers and stay quick."""
    windows = []
    start = positions.start
    for position in positions:
        if position + 1 == positions.stop or not _can_join(
            planes.layers[start : position + 1], planes.layers[position + 1], blocks_per_chunk, arena_address
        ):
            windows.append(Window(planes, range(start, position + 1)))
            start = position + 1
    return windows


def _can_join(layers: Sequence[Layer], layer: Layer, blocks_per_chunk: int, arena_address: int) -> bool:
    joined = [*layers, layer]
    low, high = _bounds(joined)
    row_bytes = _row_bytes(joined)
    # NumPy copies twice between arrays that seem to overlap, so a window must not reach across the arena.
    if layer.run_bytes != layers[0].run_bytes or low < arena_address < high:
        return False
    if (high - low) // row_bytes * layer.run_bytes > _MAX_NOMINAL_BYTES:
        return False
    stays_quick = row_bytes >= min(_QUICK_ROW_BYTES, _row_bytes([layer]))
    return stays_quick or layer.block_bytes * blocks_per_chunk < _WORTH_A_CALL_BYTES


def _bounds(layers: Sequence[Layer]) -> tuple[int, int]:
    lows, highs = zip(*(layer.bounds for layer in layers), strict=True)
    return min(lows), max(highs)


def _row_bytes(layers: Sequence[Layer]) -> int:
    """The longest row such that every run is made of whole rows."""
    origin = layers[0].bounds[0]
    return math.gcd(*(math.gcd(layer.grain_bytes, layer.bounds[0] - origin) for layer in layers))
