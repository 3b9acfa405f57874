"""The gather and scatter kernel, and its compilation. `tables.py` describes what it reads."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

# A program moves a tile at a time. A few programs must keep more in flight than the link's bandwidth x its latency.
TILE_BYTES = 32 << 10
MAX_TILE_PIECES = 512
WARPS = 16


class Variant(NamedTuple):
    """What a build of the kernel assumes."""

    aligned_bytes: int  # divides every address and length
    piece_bytes: int  # a power of two, which no piece exceeds

    @property
    def tile_pieces(self) -> int:
        return min(TILE_BYTES // self.piece_bytes, MAX_TILE_PIECES)

    @property
    def constants(self) -> dict[str, int]:
        return {"ALIGNED": self.aligned_bytes, "PIECE": self.piece_bytes, "PIECES": self.tile_pieces}


@triton.jit  # type: ignore[untyped-decorator]
def copy_pieces(table_address: tl.int64, ALIGNED: tl.constexpr, PIECE: tl.constexpr, PIECES: tl.constexpr):  # type: ignore[no-untyped-def]
    table = table_address.to(tl.pointer_type(tl.int64))
    to_arena = tl.load(table) != 0
    slots = tl.load(table + 1).to(tl.int32)
    tiles_per_extent = tl.load(table + 2).to(tl.int32)
    tiles = tl.load(table + 3).to(tl.int32)
    pieces = table + 5
    extents = table + tl.load(table + 4)
    columns = tl.arange(0, PIECE)[None, :]

    tile = tl.program_id(0)
    while tile < tiles:
        extent = extents + tile // tiles_per_extent * (5 + slots)
        arena_address, extent_start, extent_stop = tl.load(extent), tl.load(extent + 1), tl.load(extent + 2)
        first_item, stop_item = tl.load(extent + 3).to(tl.int32), tl.load(extent + 4).to(tl.int32)

        # An item is one piece of one of the chunk's blocks.
        items = first_item + tile % tiles_per_extent * PIECES + tl.arange(0, PIECES)[:, None]
        wanted = items < stop_item
        items = tl.where(wanted, items, first_item)
        piece, slot = pieces + items // slots * 5, items % slots
        block = tl.load(extent + 5 + slot)
        position = tl.load(piece + 2) + slot * tl.load(piece + 3)
        start = tl.maximum(position, extent_start)
        stop = tl.minimum(position + tl.load(piece + 4), extent_stop)
        in_pages = tl.load(piece) + block * tl.load(piece + 1) + (start - position)
        in_arena = arena_address + (start - extent_start)

        length = tl.where(wanted & (block >= 0) & (start < stop), stop - start, 0).to(tl.int32)
        source = tl.where(to_arena, in_pages, in_arena).to(tl.pointer_type(tl.uint8))
        target = tl.where(to_arena, in_arena, in_pages).to(tl.pointer_type(tl.uint8))
        # Told of the alignment, the compiler uses its widest loads and stores.
        present = columns < tl.multiple_of(length, [ALIGNED, ALIGNED])
        data = tl.load(tl.multiple_of(source, [ALIGNED, ALIGNED]) + columns, present)
        tl.store(tl.multiple_of(target, [ALIGNED, ALIGNED]) + columns, data, present)
        tile += tl.num_programs(0)


def compile_kernel(variant: Variant, capability: int) -> Any:
    """For a compute capability such as 90. This needs neither a GPU nor a C compiler."""
    signature = {"table_address": "i64"} | dict.fromkeys(variant.constants, "constexpr")
    source = ASTSource(copy_pieces, signature, variant.constants)
    options = {"num_warps": WARPS, "enable_fp_fusion": False}
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
