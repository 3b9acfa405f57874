"""The allocator's traffic with the cluster: loads of missing prefixes, and stores of computed blocks."""

from collections import deque
from concurrent.futures import Future, wait
from typing import Any

from kvmesh import Cache
from kvmesh.blocks.pool import NULL_BLOCK, Pool
from kvmesh.blocks.sequence import Sequence


class Cluster:
    def __init__(self, cache: Cache, pool: Pool, block_tokens: int) -> None:
        self.cache = cache
        self._pool = pool
        self._block_tokens = block_tokens
        self._reads: deque[tuple[Future[Any], list[int]]] = deque()

    def load(self, sequence: Sequence, ticket: str | None) -> int:
        """Fill the blocks after the computed ones. Returns the leading tokens that are then valid."""
        prefix, skip = sequence.prefix(self.cache.chunk_tokens), sequence.computed_tokens
        loaded: int = 0
        if ticket is not None:
            loaded = self.cache.pull(ticket, prefix, _table(sequence), skip_tokens=skip).result()
        # The last token is left out, since the engine needs its logits.
        prefix = prefix.head(len(sequence) - 1)
        if prefix.tokens > max(loaded, skip):
            with self.cache.lookup(prefix) as hit:
                if hit.tokens > max(loaded, skip):
                    loaded = self.cache.retrieve(hit, _table(sequence), skip_tokens=skip).result()
        return max(loaded, skip)

    def store(self, sequence: Sequence, before_tokens: int) -> None:
        """Store the chunks that have become computed since `before_tokens`."""
        size = self.cache.chunk_tokens
        start, end = before_tokens // size * size, sequence.computed_tokens // size * size
        if start < end:
            table = _table(sequence)[: end // self._block_tokens]
            future = self.cache.store(sequence.prefix(size).head(end), table, skip_tokens=start)
            self._pin(future, table[start // self._block_tokens :])

    def publish(self, sequence: Sequence, **options: Any) -> "Future[str | None]":
        table = _table(sequence)
        future: Future[str | None] = self.cache.publish(sequence.prefix(self.cache.chunk_tokens), table, **options)
        self._pin(future, table)
        return future

    def collect(self, *, block: bool = False) -> None:
        """Unpin what finished stores were reading, on the engine's thread, so that the pool needs no lock."""
        if block:
            wait([future for future, _ in self._reads])
        while self._reads and self._reads[0][0].done():
            for pinned in reversed(self._reads.popleft()[1]):
                self._pool.unpin(pinned)

    def _pin(self, future: Future[Any], table: list[int | None]) -> None:
        blocks = [block for block in table if block is not None]
        for block in blocks:
            self._pool.pin(block)
        self._reads.append((future, blocks))


def _table(sequence: Sequence) -> list[int | None]:
    return [None if block == NULL_BLOCK else block for block in sequence.block_ids]
