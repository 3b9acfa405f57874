"""Loads chunks into host memory for nobody in particular: prefetches, pins and peers' offers."""

from collections.abc import AsyncGenerator, Hashable, Sequence
from itertools import takewhile

from kvmesh_node.catalog import Want
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.paths.loader import Loader
from kvmesh_node.paths.reader import Reader
from kvmesh_node.tiers.tiers import Tiers


async def warm(tiers: Tiers, loader: Loader, owner: Hashable, wants: Sequence[Want]) -> AsyncGenerator[list[Chunk]]:
    """Yield those of one namespace's chunks that can be had and fit, in batches, each held while it is yielded."""
    chained = wants and wants[0].space.chained
    useful = takewhile(loader.can_have, wants) if chained else filter(loader.can_have, wants)
    reader = Reader(tiers, loader, owner, list(useful), streaming=False)
    try:
        while chunks := await reader.next():
            yield chunks
    finally:
        reader.close()
