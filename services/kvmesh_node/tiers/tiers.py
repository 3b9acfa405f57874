"""Host memory, with the disk below it and the GPUs above."""

import asyncio
import bisect
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.v1.model_pb2 import DISK, HOST, Namespace
from kvmesh_node.catalog import Catalog, Want
from kvmesh_node.config import NodeConfig
from kvmesh_node.core.budget import HoldBudget
from kvmesh_node.core.chunk import PAGE_BYTES, Chunk
from kvmesh_node.core.leases import MAX_LEASES, Leases
from kvmesh_node.core.tier import MemoryTier
from kvmesh_node.disk.tier import DiskTier
from kvmesh_node.tiers.gpu import GpuTier
from kvmesh_node.waiting import Signal
from kvmesh_ops.arena import Arena
from kvmesh_ops.device_arena import gpu_arenas

log = logging.getLogger(__name__)

# Each batch costs a round trip in which nothing is copied, so they are as large as a copy can be without seeming stuck.
MAX_BATCH_BYTES = 1 << 30
MAX_BATCH_CHUNKS = 2048

# A lookup works without its lease and a hand-off does not, so lookups may take only this much of what can be leased.
_LOOKUPS_SHARE = 0.75


class Tiers:
    """`on_change(key)` is told when a key's tier may have changed, and `on_learn()` when a namespace is new."""

    def __init__(self, config: NodeConfig, on_change: Callable[[bytes], None], on_learn: Callable[[], None]) -> None:
        capacity = config.host_bytes // PAGE_BYTES * PAGE_BYTES
        segment = _segment_bytes(capacity)
        self._on_change, self._on_learn = on_change, on_learn
        try:
            self.arena = Arena.create(capacity, near_gpu=True)
            devices = gpu_arenas(config.gpu_bytes) if config.gpu_bytes else []
        except (OSError, ValueError) as error:
            raise InvalidRequest(str(error)) from None
        self.host = MemoryTier(
            capacity, segment, config.policy, time.monotonic, config.tenant_quota_bytes, self._host_changed
        )
        self.gpus = [GpuTier(device, self.arena, self.host, config.policy, self.room_made) for device in devices]
        self.disk: DiskTier | None = None
        if config.disks:
            self.disk = DiskTier(
                config.disks, config.disk_bytes, self.arena, self.host, lambda key, _: on_change(key), self.room_made
            )
        self.catalog = Catalog(capacity, self._learned)
        # A quarter of host memory can be neither leased nor pinned, so that chunks can always stream through.
        self.leases = Leases(self.host, time.monotonic, capacity // 2)
        self.pins = Leases(self.host, time.monotonic, capacity // 4)
        self.budget = HoldBudget(owner_bytes=capacity // 4, total_bytes=capacity * 3 // 4)
        self.error = ""
        """Why host memory stopped short of its capacity."""
        self._room = Signal()

    async def open(self) -> None:
        if self.disk is not None:
            await self.disk.open()
            for namespace in self.disk.namespaces():
                try:
                    self.catalog.learn(namespace)
                except InvalidRequest as error:
                    log.warning("chunks on disk stay there unused: %s", error)

    async def grow(self, on_segment: Callable[[int, int], None]) -> None:
        """Allocate host memory a segment at a time, and announce each."""
        while self._growing:
            offset = self.host.ready_bytes
            length = min(self.host.segment_bytes, self.host.capacity_bytes - offset)
            try:
                await asyncio.to_thread(self.arena.touch, offset, length)
            except OSError as error:
                self.error = f"only {offset} bytes could be allocated: {error}"
                log.error("host memory: %s", self.error)
            else:
                self.host.grow()
                on_segment(offset, length)
            self.room_made()

    def tier_of(self, key: bytes) -> int:
        """Where a peer can get this chunk: HOST, DISK, or 0."""
        if chunk := self.host.chunks.get(key):
            return 0 if chunk.transient else HOST
        return DISK if self.on_disk(key) else 0

    def tiers_of(self, keys: Sequence[bytes]) -> bytearray:
        """HOST, DISK or 0 for each key."""
        in_host, disk = self.host.chunks, self.disk or ()
        return bytearray([HOST if key in in_host else DISK if key in disk else 0 for key in keys])

    def has(self, key: bytes) -> bool:
        return key in self.host.chunks or self.on_disk(key)

    def on_disk(self, key: bytes) -> bool:
        return self.disk is not None and key in self.disk

    def in_host(self, keys: Sequence[bytes]) -> list[Chunk]:
        return list(filter(None, map(self.host.chunks.get, keys)))

    def used(self, keys: list[bytes]) -> None:
        """Somebody has looked up this prefix."""
        self.host.looked_up(keys)
        if self.disk is not None:
            self.disk.touch(keys)

    def lease_found(self, lease: Hashable, chunks: list[Chunk], ttl_s: float) -> None:
        """Keep as many as may be of the chunks that a lookup has found in one namespace."""
        leases = self.leases
        room = max(0, int(leases.cap_bytes * _LOOKUPS_SHARE) - leases.leased_bytes)
        if chunks and len(chunks) * chunks[0].size_bytes > room:
            added = accumulate(0 if chunk.leases else chunk.size_bytes for chunk in chunks)
            chunks = chunks[: bisect.bisect_right(list(added), room)]
        if chunks and len(leases) < MAX_LEASES * _LOOKUPS_SHARE:
            leases.grant(lease, chunks, ttl_s)

    def end_lease(self, lease: Hashable) -> None:
        if self.leases.release(lease):
            self.room_made()

    def gpu(self, device: str) -> GpuTier | None:
        return next((gpu for gpu in self.gpus if gpu.arena.device == device), None)

    def reserve(self, want: Want, *, streaming: bool = False) -> Chunk | None:
        """Room in host memory. Nothing is evicted while more segments are on their way."""
        return self.host.reserve(
            want.key,
            want.parent,
            want.tenant,
            want.space.chunk_bytes,
            chained=want.space.chained,
            streaming=streaming,
            transient=want.transient,
            evict=not self._growing,
        )

    def give_back(self, owner: Hashable, size_bytes: int) -> None:
        """The owner has ended holds on this many bytes."""
        if size_bytes:
            self.budget.give_back(owner, size_bytes)
            self.room_made()

    def room_made(self) -> None:
        self._room.notify()

    async def wait_for_room(self, deadline: float, patience_s: float) -> bool:
        """Wait for a new segment until the deadline, or for a release for `patience_s`. False if none came."""
        if self._growing:
            return await self._room.wait(deadline)
        may_come = self.host.holds or self.budget.held_bytes or self.disk is not None
        return bool(may_come) and await self._room.wait(min(deadline, time.monotonic() + patience_s))

    @property
    def _growing(self) -> bool:
        return self.host.ready_bytes < self.host.capacity_bytes and not self.error

    def _host_changed(self, chunk: Chunk, present: bool) -> None:
        if space := self.catalog.of_key(chunk.key):
            space.host_chunks += 1 if present else -1
        if not present:
            for gpu in self.gpus:
                gpu.tier.remove(chunk.key)
        if not chunk.transient:
            if present and self.disk is not None:
                self.disk.write_behind(chunk)
            self._on_change(chunk.key)

    def _learned(self, namespace: Namespace) -> None:
        if self.disk is not None:
            self.disk.remember(namespace)
        self._on_learn()


def _segment_bytes(capacity_bytes: int) -> int:
    """Small enough that the first is ready soon, and large enough that there are not thousands to register."""
    return min(max(1 << (capacity_bytes // 128).bit_length(), 64 << 20), 1 << 30)
