"""Cached chunks, least recently used first."""

from collections import OrderedDict
from collections.abc import Iterable

from kvmesh_node.core.chunk import Chunk


class Queue:
    """A chunk that cannot be evicted when its turn comes steps out of the queue, until it can be or is used again.

    So no search passes over the same chunk twice, however many are leased, held or have children.
    """

    __slots__ = ("chunks",)

    def __init__(self) -> None:
        self.chunks: OrderedDict[Chunk, None] = OrderedDict()

    def use(self, chunks: Iterable[Chunk]) -> None:
        order = self.chunks
        for chunk in chunks:
            if chunk in order:
                order.move_to_end(chunk)
            else:
                order[chunk] = None

    def restore(self, chunk: Chunk) -> None:
        """The chunk can be evicted now. If it has missed its turn, it goes next."""
        if chunk not in self.chunks:
            self.chunks[chunk] = None
            self.chunks.move_to_end(chunk, last=False)

    def discard(self, chunk: Chunk) -> None:
        self.chunks.pop(chunk, None)

    def victim(self) -> Chunk | None:
        order = self.chunks
        while order:
            chunk = next(iter(order))
            if not (chunk.children or chunk.holds or chunk.leases):
                return chunk
            del order[chunk]
        return None
