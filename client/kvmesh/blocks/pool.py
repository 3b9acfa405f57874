"""The block ids of one device: who holds them, what they contain, and which goes next."""

from collections import OrderedDict
from collections.abc import Iterable

from kvmesh import Error

NULL_BLOCK = 0
"""Stands for positions outside a sliding window. It is never handed out, and must never be written."""


class OutOfBlocks(Error):
    """A device has too few free blocks. Nothing was changed."""


class Pool:
    """Each block but the null one is empty, idle (cached, and held by nobody), or held.

    Sequences hold a block by reference. A copy or store that has yet to read it holds it by a pin, which keeps it
    from being reused but does not make it shared.
    """

    def __init__(self, blocks: int) -> None:
        self.total = max(blocks - 1, 0)
        self.references = [0] * blocks
        self.cached: dict[bytes, int] = {}
        self.hashes: list[bytes | None] = [None] * blocks
        self._pins: dict[int, int] = {}
        self._empty = list(range(blocks - 1, NULL_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def cost(self, shared: Iterable[int]) -> int:
        """How many free blocks it takes to share these."""
        return sum(block in self._idle for block in shared)

    def take(self) -> int:
        """An empty block, or else the one that has been idle longest."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            self._forget(block)
        self.references[block] = 1
        return block

    def share(self, block: int) -> None:
        if block != NULL_BLOCK:
            self._idle.pop(block, None)
            self.references[block] += 1

    def release(self, block: int) -> None:
        if block != NULL_BLOCK:
            self.references[block] -= 1
            self._settle(block)

    def pin(self, block: int) -> None:
        self._pins[block] = self._pins.get(block, 0) + 1

    def unpin(self, block: int) -> None:
        self._pins[block] -= 1
        if not self._pins[block]:
            del self._pins[block]
            self._settle(block)

    def offer(self, block: int, content: bytes) -> int:
        """Cache a full, computed block. Returns the block to hold from now on: an equal one, if there was one."""
        equal = self.cached.setdefault(content, block)
        if equal == block:
            self.hashes[block] = content
        else:
            self.share(equal)
            self.release(block)
        return equal

    def reset(self) -> None:
        while self._idle:
            block, _ = self._idle.popitem()
            self._forget(block)
            self._empty.append(block)

    def _settle(self, block: int) -> None:
        if self.references[block] or block in self._pins:
            return
        if self.hashes[block] is None:
            self._empty.append(block)
        else:
            self._idle[block] = None

    def _forget(self, block: int) -> None:
        content, self.hashes[block] = self.hashes[block], None
        assert content is not None
        del self.cached[content]
