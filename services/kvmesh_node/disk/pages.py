"""A chunk's bytes as direct I/O needs them: in whole pages."""

from kvmesh_node.core.chunk import Chunk, padded
from kvmesh_ops.arena import Arena


def pages_of(arena: Arena, chunk: Chunk) -> list[memoryview]:
    """A chunk's extents, with the padding that the allocator leaves after the last."""
    return arena.views([(offset, padded(length)) for offset, length in chunk.extents])


def without_padding(pages: list[memoryview], size_bytes: int) -> list[memoryview]:
    padding_bytes = padded(size_bytes) - size_bytes
    return [*pages[:-1], pages[-1][:-padding_bytes]] if padding_bytes else pages
