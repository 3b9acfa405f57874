"""Writes chunks to host memory in bounded batches: reserve, let somebody copy, commit."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from weakref import WeakValueDictionary

from kvmesh_node.catalog import Want
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.paths.reader import BATCH_DEADLINE_S, Claim
from kvmesh_node.tiers.tiers import MAX_BATCH_BYTES, MAX_BATCH_CHUNKS, Tiers

# Room that others' copies hold comes back within this. Past it, we drop the store rather than keep its blocks busy.
_PATIENCE_S = 0.5

_lines: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


class Writer:
    """`on_cached` is given the keys that have become cached, at a moment when all of them still are."""

    def __init__(
        self,
        tiers: Tiers,
        owner: Hashable,
        wants: Sequence[Want],
        on_cached: Callable[[list[bytes]], None] = lambda keys: None,
    ) -> None:
        self.batch: list[Claim] = []
        """What the writer may be writing now."""
        self.dropped = False
        self._tiers, self._owner, self._on_cached = tiers, (owner, "writes"), on_cached
        self._wants = deque(wants)

    async def next(self) -> list[Chunk]:
        """Reserve the next batch. Empty at the end, or if there is no room."""
        deadline = time.monotonic() + BATCH_DEADLINE_S
        self._fill()
        if self._wants and not self.batch:
            # An owner's stores wait in line, so that a release wakes one of them and not hundreds.
            async with _lines.setdefault(self._owner, asyncio.Lock()):
                await self._wait_and_fill(deadline)
        return [claim.chunk for claim in self.batch]

    def commit(self) -> None:
        host, chunks = self._tiers.host, [claim.chunk for claim in self.batch]
        for chunk in chunks:
            host.hold(chunk)
            host.commit(chunk)
        self._on_cached([chunk.key for chunk in chunks])
        if not all(chunk.key in host.chunks for chunk in chunks):
            self._wants.clear()  # A clear doomed them, and what follows them would be of no use.
        self._end_batch(host.release)

    def close(self) -> None:
        """Drop the batch. Call this only when nothing writes to it any more."""
        self._wants.clear()
        self._on_cached = lambda keys: None  # It may lead back to us, and a cycle would wait long to be collected.
        self._end_batch(self._tiers.host.abort)

    async def _wait_and_fill(self, deadline: float) -> None:
        self._fill()
        while self._wants and not self.batch:
            behind_our_own = self._tiers.budget.held_by(self._owner)
            if not await self._tiers.wait_for_room(deadline, BATCH_DEADLINE_S if behind_our_own else _PATIENCE_S):
                self.dropped = True
                return
            self._fill()

    def _fill(self) -> None:
        tiers, batch_bytes, skipped = self._tiers, 0, []
        while self._wants and len(self.batch) < MAX_BATCH_CHUNKS:
            want = self._wants[0]
            if want.key in tiers.host.chunks:
                skipped.append(want.key)
            else:
                batch_bytes += want.space.chunk_bytes
                if (self.batch and batch_bytes > MAX_BATCH_BYTES) or not self._reserve(want):
                    break
            self._wants.popleft()
        self._on_cached(skipped)

    def _reserve(self, want: Want) -> bool:
        tiers = self._tiers
        if not tiers.budget.take(self._owner, want.space.chunk_bytes):
            return False
        # A prompt that outgrows host memory goes on once its earlier chunks are safe on disk.
        if chunk := tiers.reserve(want, streaming=tiers.on_disk(want.space.digest + want.parent)):
            self.batch.append(Claim(want, tiers.host, chunk))
        else:
            tiers.budget.give_back(self._owner, want.space.chunk_bytes)
        return chunk is not None

    def _end_batch(self, end: Callable[[Chunk], None]) -> None:
        batch, self.batch = self.batch, []
        for claim in batch:
            end(claim.chunk)
        self._tiers.give_back(self._owner, sum(claim.chunk.size_bytes for claim in batch))
