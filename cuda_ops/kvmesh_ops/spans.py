"""Which bytes of the engine's pages go with which bytes of an arena."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvmesh_ops.planes import Planes

Int64s = NDArray[np.int64]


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
        """Of one chunk's runs, in the chunk's order."""
        addresses: Int64s = np.multiply.outer(self.strides_bytes, blocks)
        addresses += self.plane_addresses[:, None]
        return addresses.ravel()


class Span(NamedTuple):
    """Runs that lie one after another in the arena from `offset`. Part of a run is a span of its own."""

    offset: int
    addresses: Int64s
    run_bytes: int


def check_copy(planes: Planes, arena_bytes: int, blocks: Int64s, extents: Int64s, layers: range | None) -> range:
    """Refuse a copy that would stray outside the pages or the arena. Returns the layers to copy."""
    planes.checked(blocks, lowest=-1)
    sizes_bytes = [0] * len(blocks)
    previous_row = 0
    for row, offset, length in extents.tolist():
        if not previous_row <= row < len(blocks):
            raise ValueError(f"an extent of chunk {row} follows chunk {previous_row}, in a copy of {len(blocks)}")
        if not 0 <= offset <= offset + length <= arena_bytes:
            raise ValueError(f"{length} bytes at {offset} lie outside an arena of {arena_bytes}")
        sizes_bytes[row] += length
        previous_row = row
    chunk_bytes = planes.block_bytes * blocks.shape[1]
    if wrong := set(sizes_bytes) - {0, chunk_bytes}:
        raise ValueError(f"a chunk's extents hold {wrong.pop()} bytes, but its blocks hold {chunk_bytes}")
    if layers is None:
        return range(len(planes.layers))
    if layers.step != 1 or layers.start < 0:
        raise ValueError(f"layers is {layers}; give neighbouring positions, counted from 0")
    return range(len(planes.layers))[layers.start : max(layers.stop, 0)]


def placed(extents: Int64s) -> Iterator[tuple[int, int, int, int]]:
    """For each extent: its row, where in the chunk it starts, its offset in the arena and its length."""
    previous_row = position = 0
    for row, offset, length in extents.tolist():
        if row != previous_row:
            previous_row, position = row, 0
        yield row, position, offset, length
        position += length


def spans(band: Band, blocks: Int64s, extents: Sequence[tuple[int, int, int, int]]) -> Iterator[Span]:
    """The band's part of some placed extents, less the blocks numbered -1."""
    band_start, band_stop = band.start_bytes * blocks.shape[1], band.stop_bytes * blocks.shape[1]
    with_gaps = (blocks < 0).any(axis=1).tolist()
    for row, position, offset, length in extents:
        start, stop = max(position, band_start) - band_start, min(position + length, band_stop) - band_start
        if start >= stop:
            continue
        addresses = band.addresses(blocks[row])
        origin = offset - position + band_start
        wanted = _present(band, blocks[row]) if with_gaps[row] else [(start, stop)]
        for low, high in wanted:
            yield from _cut(addresses, band.run_bytes, origin, max(low, start), min(high, stop))


def _present(band: Band, blocks: Int64s) -> list[list[int]]:
    """The byte ranges of a band that belong to real blocks."""
    present = np.tile(blocks >= 0, len(band.plane_addresses))
    edges = np.flatnonzero(np.diff(present, prepend=False, append=False)) * band.run_bytes
    return edges.reshape(-1, 2).tolist()  # type: ignore[no-any-return]


def _cut(addresses: Int64s, run_bytes: int, origin: int, start: int, stop: int) -> Iterator[Span]:
    """Bytes `start` to `stop` of the runs: the end of one, whole ones, and the start of one."""
    while start < stop:
        run, within = divmod(start, run_bytes)
        whole = 0 if within else (stop - start) // run_bytes
        if whole:
            span = Span(origin + start, addresses[run : run + whole], run_bytes)
        else:
            span = Span(origin + start, addresses[run : run + 1] + within, min(run_bytes - within, stop - start))
        yield span
        start += len(span.addresses) * span.run_bytes
