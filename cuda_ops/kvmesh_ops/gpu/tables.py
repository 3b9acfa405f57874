"""What the kernel reads: one table of int64 words for a launch.

header    to_arena, slots (blocks in a chunk), tiles for each extent, tiles in all, the word at which extents start
pieces    each: address in block 0, block stride, position in the chunk for slot 0, run size, length
extents   each: address in the arena, start and stop in the chunk, first and stop item, then the chunk's block ids

A piece is a plane's run, or part of a long one. Item `i` is piece `i // slots` of the block in slot `i % slots`.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from kvmesh_ops.gpu.kernel import Variant
from kvmesh_ops.planes import Planes
from kvmesh_ops.spans import Int64s, Placed

TABLE_BYTES = 4 << 20

_HEADER_WORDS = 5
_MAX_PIECE_BYTES = 4096
_MAX_PIECES = 1 << 16
_MAX_INDEX = (1 << 31) - (1 << 20)  # the kernel counts in 32 bits


def variant_for(planes: Planes) -> Variant:
    aligned_bytes = math.gcd(16, *(math.gcd(layer.grain_bytes, layer.bounds[0]) for layer in planes.layers))
    longest_bytes = max(layer.run_bytes for layer in planes.layers)
    return Variant(aligned_bytes, min(1 << (longest_bytes - 1).bit_length(), _MAX_PIECE_BYTES))


class Tables:
    def __init__(self, planes: Planes, variant: Variant) -> None:
        self._variant = variant
        self._starts_bytes = planes.starts_bytes
        counts = [len(layer.plane_addresses) for layer in planes.layers]
        addresses = np.concatenate([layer.plane_addresses for layer in planes.layers])
        strides, runs = np.repeat([(layer.stride_bytes, layer.run_bytes) for layer in planes.layers], counts, axis=0).T
        pieces = -(-runs // variant.piece_bytes)
        if pieces.sum() > _MAX_PIECES:
            raise ValueError(f"a block of these tensors has {pieces.sum()} pieces; a GPU copies at most {_MAX_PIECES}")
        plane = np.repeat(np.arange(len(runs)), pieces)
        within = (np.arange(len(plane)) - (np.cumsum(pieces) - pieces)[plane]) * variant.piece_bytes
        lengths = np.minimum(runs[plane] - within, variant.piece_bytes)
        self._pieces = np.column_stack([addresses[plane] + within, strides[plane], within, runs[plane], lengths])
        # For each piece, where its plane starts and stops in a chunk of one block.
        self._plane_stops = np.cumsum(runs)[plane]
        self._plane_starts = self._plane_stops - runs[plane]

    def launches(self, to_arena: bool, blocks: Int64s, parts: Sequence[Placed], layers: range) -> Iterator[Int64s]:
        """Usually one table. Each part's offset is its address."""
        slots = blocks.shape[1]
        extents = self._extents(blocks, parts, layers)
        if not len(extents):
            return
        pieces = self._pieces.copy()
        pieces[:, 2] += self._plane_starts * slots
        tiles = -(-int((extents[:, 4] - extents[:, 3]).max()) // self._variant.tile_pieces)
        extents_at = _HEADER_WORDS + pieces.size
        step = min((TABLE_BYTES // 8 - extents_at) // extents.shape[1], _MAX_INDEX // tiles)
        if not step or len(pieces) * slots > _MAX_INDEX:
            raise ValueError(f"a chunk of {slots} blocks is too long for a GPU to copy; lower chunk_tokens")
        for i in range(0, len(extents), step):
            some = extents[i : i + step]
            header = [to_arena, slots, tiles, tiles * len(some), extents_at]
            yield np.concatenate([header, pieces.ravel(), some.ravel()], dtype=np.int64)

    def _extents(self, blocks: Int64s, parts: Sequence[Placed], layers: range) -> Int64s:
        """Clipped to the layers, and with only the items of the planes that each touches."""
        slots = blocks.shape[1]
        rows, positions, addresses, lengths = np.array(parts, np.int64).reshape(-1, 4).T
        if ((positions | addresses | lengths) % self._variant.aligned_bytes).any():
            raise ValueError(f"extents must be aligned to {self._variant.aligned_bytes} bytes")
        starts = np.maximum(positions, self._starts_bytes[layers.start] * slots)
        stops = np.minimum(positions + lengths, self._starts_bytes[layers.stop] * slots)
        first_items = np.searchsorted(self._plane_stops * slots, starts, "right") * slots
        stop_items = np.searchsorted(self._plane_starts * slots, stops, "left") * slots
        extents: Int64s = np.column_stack(
            [addresses + starts - positions, starts, stops, first_items, stop_items, blocks[rows]]
        )
        return extents.compress(starts < stops, axis=0)
