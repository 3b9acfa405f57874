"""Which bytes of the engine's pages go with which bytes of an arena."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvmesh_ops.planes import Planes

Int64s = NDArray[np.int64]
# An extent: its chunk's row of blocks, where in the chunk it starts, its offset in the arena, and its length.
Placed = tuple[int, int, int, int]


class Band:
    """Neighbouring layers with one run size, whose runs are computed together."""

    def __init__(self, planes: Planes, positions: range) -> None:
        self.layers = planes.layers[positions.start : positions.stop]
        self.run_bytes = self.layers[0].run_bytes
        self.start_bytes = planes.starts_bytes[positions.start]
        self.stop_bytes = planes.starts_bytes[positions.stop]
        self.plane_addresses = np.concatenate([layer.plane_addresses for layer in self.layers])
        self.strides_bytes = np.repeat(
            [layer.stride_bytes for layer in self.layers], [len(layer.plane_addresses) for layer in self.layers]
        )

    def addresses(self, blocks: Int64s) -> Int64s:
        """Of every run: chunk by chunk, each in its own order."""
        addresses: Int64s = self.strides_bytes[:, None] * blocks[:, None, :]
        addresses += self.plane_addresses[:, None]
        return addresses.ravel()


class Span(NamedTuple):
    """Runs that lie one after another in the arena from `offset`. Part of a run is a span of its own."""

    offset: int
    addresses: Int64s
    run_bytes: int

    @property
    def size_bytes(self) -> int:
        return len(self.addresses) * self.run_bytes


def place(planes: Planes, arena_bytes: int, blocks: Int64s, extents: Int64s) -> tuple[Int64s, list[Placed]]:
    """The rows of `blocks` that have extents, and the extents by those. Refuses a copy that would stray."""
    rows: list[int] = []
    sizes_bytes: list[int] = []
    parts = []
    for row, offset, length in extents.tolist():
        if not (rows[-1] if rows else 0) <= row < len(blocks):
            raise ValueError(f"an extent of chunk {row} is out of order, in a copy of {len(blocks)} chunks")
        if not 0 <= offset <= offset + length <= arena_bytes:
            raise ValueError(f"{length} bytes at {offset} lie outside an arena of {arena_bytes}")
        if not rows or row != rows[-1]:
            rows.append(row)
            sizes_bytes.append(0)
        parts.append((len(rows) - 1, sizes_bytes[-1], offset, length))
        sizes_bytes[-1] += length
    chunk_bytes = planes.block_bytes * blocks.shape[1]
    if wrong := set(sizes_bytes) - {chunk_bytes}:
        raise ValueError(f"a chunk's extents hold {wrong.pop()} bytes, but its blocks hold {chunk_bytes}")
    return planes.checked(blocks[rows], lowest=-1), parts


def spans(band: Band, blocks: Int64s, parts: Sequence[Placed], *, join: bool) -> Iterator[Span]:
    """The band's share of some extents, less the blocks numbered -1. With `join`, a span may cover several."""
    addresses = band.addresses(blocks)
    stretches = _stretches(band, blocks, parts)
    for offset, start, stop in _joined(stretches) if join else stretches:
        while start < stop:
            run, within = divmod(start, band.run_bytes)
            if not within and (whole := (stop - start) // band.run_bytes):
                span = Span(offset, addresses[run : run + whole], band.run_bytes)
            else:
                span = Span(offset, addresses[run : run + 1] + within, min(band.run_bytes - within, stop - start))
            yield span
            offset += span.size_bytes
            start += span.size_bytes


def _stretches(band: Band, blocks: Int64s, parts: Sequence[Placed]) -> Iterator[tuple[int, int, int]]:
    """Each is an arena offset, and where it starts and stops among the band's bytes of all the chunks."""
    band_start = band.start_bytes * blocks.shape[1]
    band_bytes = band.stop_bytes * blocks.shape[1] - band_start
    with_gaps = set(np.flatnonzero((blocks < 0).any(axis=1)).tolist())
    for row, position, offset, length in parts:
        origin = position - band_start
        for low, high in _present(band, blocks[row]) if row in with_gaps else [(0, band_bytes)]:
            start, stop = max(low, origin), min(high, origin + length)
            if start < stop:
                yield offset + start - origin, row * band_bytes + start, row * band_bytes + stop


def _present(band: Band, blocks: Int64s) -> list[tuple[int, int]]:
    """The ranges of the band's bytes in one chunk that belong to real blocks."""
    present = np.tile(blocks >= 0, len(band.plane_addresses))
    edges = (np.flatnonzero(np.diff(present, prepend=False, append=False)) * band.run_bytes).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _joined(stretches: Iterator[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    joined: list[tuple[int, int, int]] = []
    for offset, start, stop in stretches:
        if joined and joined[-1][2] == start and joined[-1][0] - joined[-1][1] == offset - start:
            offset, start, _ = joined.pop()
        joined.append((offset, start, stop))
    return joined
