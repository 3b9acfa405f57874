"""Reads chunks in order through a bounded window of holds, wherever they lie.

Disk and network fill the back of the window while the reader copies from its front, so a prompt that is larger than
host memory streams through it. A reader never waits for room while it holds any, so readers cannot deadlock.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from kvmesh_api.limits import TRANSFER_DEADLINE_S
from kvmesh_node.catalog import Want
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.core.tier import MemoryTier
from kvmesh_node.paths.loader import Loader
from kvmesh_node.tiers.gpu import GpuTier
from kvmesh_node.tiers.tiers import MAX_BATCH_BYTES, MAX_BATCH_CHUNKS, Tiers

BATCH_DEADLINE_S = TRANSFER_DEADLINE_S - 1
"""A node answers within this, so that a client's own deadline passes only if the node is dead or frozen."""

_READ_AHEAD_BYTES = 256 << 20


class Claim(NamedTuple):
    """A hold on a chunk."""

    want: Want
    tier: MemoryTier
    chunk: Chunk
    landed: "asyncio.Future[bool] | None" = None

    @property
    def ready(self) -> bool:
        return self.landed is None or (self.landed.done() and self.landed.result())


class Reader:
    """`searches` look for keys on peers. The next is used up whenever the first chunk has no known source."""

    def __init__(
        self,
        tiers: Tiers,
        loader: Loader,
        owner: Hashable,
        wants: Sequence[Want],
        *,
        gpu: GpuTier | None = None,
        searches: Iterable[Callable[[Sequence[bytes]], Awaitable[object]]] = (),
        streaming: bool = True,
    ) -> None:
        self.batch: list[Claim] = []
        """What the reader may be reading now."""
        self._tiers, self._loader, self._owner = tiers, loader, (owner, "reads")
        self._gpu, self._searches, self._streaming = gpu, iter(searches), streaming
        self._wants = deque(wants)
        self._window: deque[Claim] = deque()
        self._window_bytes = 0
        self._read_ahead_bytes = min(_READ_AHEAD_BYTES, tiers.host.capacity_bytes // 8)

    @property
    def finished(self) -> bool:
        """Whether every chunk has been in a batch."""
        return not (self._wants or self._window)

    async def next(self) -> list[Chunk]:
        """Release the last batch, and return the next. Empty at the end, or at a chunk that cannot be had in time."""
        self._release(self.batch)
        self.batch = []
        deadline = time.monotonic() + BATCH_DEADLINE_S
        while not self.finished and time.monotonic() < deadline:
            self.fill()
            while self._window and self._window[0].ready:
                self.batch.append(self._window.popleft())
            if self.batch or not await self._wait(deadline):
                break
        return [claim.chunk for claim in self.batch]

    def fill(self) -> None:
        """Hold, or start loading, as many more as fit the window."""
        budget, host = self._tiers.budget, self._tiers.host
        while self._wants and len(self._window) < MAX_BATCH_CHUNKS:
            size = self._wants[0].space.chunk_bytes
            limit = MAX_BATCH_BYTES if self._wants[0].key in host.chunks else self._read_ahead_bytes
            # Room for two, so that one chunk can load while another is read.
            if (len(self._window) > 1 and self._window_bytes + size > limit) or not budget.take(self._owner, size):
                return
            if not (claim := self._claim(self._wants[0])):
                budget.give_back(self._owner, size)
                return
            claim.tier.hold(claim.chunk)
            self._wants.popleft()
            self._window.append(claim)
            self._window_bytes += size

    def close(self) -> None:
        """Call this only when nothing reads the batch any more."""
        self._release([*self.batch, *self._window])
        self.batch = []
        self._window.clear()
        self._wants.clear()
        self._searches = iter(())  # They may lead back to us, and a cycle would wait long to be collected.

    async def _wait(self, deadline: float) -> bool:
        """Wait for whatever keeps the first chunk from being ready. False to give up."""
        if self._window and (landed := self._window[0].landed):
            if landed.done():
                self._rewind()
                # A stalled disk keeps its records and refuses at once, so to ask it again would be a busy loop.
                return self._wants[0].key in self._tiers.host.chunks or not self._tiers.on_disk(self._wants[0].key)
            done, _ = await asyncio.wait([landed], timeout=deadline - time.monotonic())
            return bool(done)
        if self._loader.can_have(self._wants[0]):
            return await self._tiers.wait_for_room(deadline, BATCH_DEADLINE_S)
        if search := next(self._searches, None):
            await search([want.key for want in self._wants])
        return search is not None

    def _rewind(self) -> None:
        """A load failed, so start again from that chunk, which may have another source."""
        self._wants.extendleft(claim.want for claim in reversed(self._window))
        self._release(list(self._window))
        self._window.clear()

    def _claim(self, want: Want) -> Claim | None:
        host = self._tiers.host
        if self._gpu and (chunk := self._gpu.tier.chunks.get(want.key)):
            return Claim(want, self._gpu.tier, chunk)
        if chunk := host.chunks.get(want.key):
            return Claim(want, host, chunk)
        load = self._loader.load(want, streaming=self._streaming)
        return load and Claim(want, host, *load)

    def _release(self, claims: list[Claim]) -> None:
        size = sum(claim.want.space.chunk_bytes for claim in claims)
        for claim in claims:
            claim.tier.release(claim.chunk)
        self._window_bytes -= size
        self._tiers.give_back(self._owner, size)
