"""One GPU's copies of the chunks that are read most. Host memory stays the backing copy."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from kvmesh_node import metrics
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.core.tier import MemoryTier
from kvmesh_ops.arena import Arena
from kvmesh_ops.device_arena import DeviceArena

log = logging.getLogger(__name__)

_MAX_QUEUED = 1 << 16


class GpuTier:
    def __init__(
        self, arena: DeviceArena, host_arena: Arena, host: MemoryTier, policy: str, on_release: Callable[[], None]
    ) -> None:
        self.arena = arena
        self.tier = MemoryTier(arena.size_bytes, host.segment_bytes, policy, time.monotonic)
        while self.tier.ready_bytes < self.tier.capacity_bytes:
            self.tier.grow()
        self.error = ""
        self._host_arena, self._host, self._on_release = host_arena, host, on_release
        self._queued: asyncio.Queue[bytes] = asyncio.Queue(_MAX_QUEUED)
        self._one_at_a_time = asyncio.Lock()

    def reused(self, keys: list[bytes]) -> None:
        """An engine on this GPU is about to read this prefix."""
        self.tier.looked_up(keys)
        self.tier.storing(keys)

    def fill_later(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if not self._queued.full():
                self._queued.put_nowait(key)

    async def run(self) -> None:
        while True:
            await self.fill(await self._queued.get())

    async def fill(self, key: bytes) -> bool:
        """Copy a chunk up from host memory. Returns whether this GPU has it."""
        # Shielded, because the holds must outlast the copy even if the caller gives up.
        return await asyncio.shield(self._fill(key))

    async def _fill(self, key: bytes) -> bool:
        async with self._one_at_a_time:
            source = self._host.chunks.get(key)
            if source and not source.transient and key not in self.tier.chunks:
                target = self.tier.reserve(key, source.parent, source.tenant, source.size_bytes, chained=source.chained)
                if target:
                    await self._copy(source, target)
            return key in self.tier.chunks

    async def _copy(self, source: Chunk, target: Chunk) -> None:
        self._host.hold(source)
        started = time.monotonic()
        try:
            await asyncio.to_thread(self.arena.fill, self._host_arena, source.extents, target.extents)
        except (OSError, RuntimeError) as error:
            if not self.error:
                log.error("cannot fill the tier on GPU %s: %s", self.arena.device, error)
            self.error = str(error)
        else:
            self.error = ""
            metrics.moved("gpu_fill", source.size_bytes, time.monotonic() - started)
        if self.error or self._host.chunks.get(source.key) is not source:
            self.tier.abort(target)
        else:
            self.tier.commit(target)
        self._host.release(source)
        self._on_release()
