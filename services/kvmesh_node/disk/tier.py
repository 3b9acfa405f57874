"""The disk tier, as the node sees it. Its methods run on the node's loop; threads only move bytes."""

import asyncio
import contextlib
import logging
import operator
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from kvmesh_api.errors import InvalidRequest, Unavailable
from kvmesh_api.v1.admin_pb2 import TierStatus
from kvmesh_api.v1.model_pb2 import DISK, Namespace
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.core.tier import MemoryTier
from kvmesh_node.disk import metrics
from kvmesh_node.disk.directory import Directory
from kvmesh_node.disk.drive import Drive
from kvmesh_node.disk.index import Index
from kvmesh_node.disk.layouts import Layouts
from kvmesh_node.disk.reader import Reader
from kvmesh_node.disk.scan import Scan, open_directory
from kvmesh_node.disk.writer import Writer
from kvmesh_ops.arena import Arena
from kvmesh_serving.tasks import Tasks

log = logging.getLogger(__name__)

INSPECT_S = 1.0
SYNC_DEADLINE_S = 40.0
"""Within the minute that an admin call has by default, even through a controller."""
_MIN_SHARE_BYTES = 64 << 10
_LAYOUTS_SHARE = 16


class DiskTier:
    def __init__(
        self,
        directories: Sequence[Path],
        capacity_bytes: int,
        arena: Arena,
        host: MemoryTier,
        on_change: Callable[[bytes, bool], None],
        on_release: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        share_bytes = capacity_bytes // len(directories)
        if share_bytes < _MIN_SHARE_BYTES:
            raise InvalidRequest(
                f"--disk-size is {capacity_bytes} bytes; give at least 64KiB for each --disk, with a unit, as in 500GiB"
            )
        self._capacity_bytes = capacity_bytes
        self._drives = [Drive(Path(path).absolute(), share_bytes, clock) for path in directories]
        self._index = Index(self._drives)
        self._layouts = Layouts(share_bytes // _LAYOUTS_SHARE)
        self._reader = Reader(arena, self._index)
        self._writer = Writer(arena, host, self._index, on_release)
        self._on_change = on_change
        self._tasks = Tasks()

    async def open(self) -> None:
        """Lock and read the directories. If any is refused, no file has been changed."""
        scans = {}
        try:
            for drive in self._drives:
                drive.directory, scans[drive] = await asyncio.to_thread(open_directory, drive.path, create=True)
        except InvalidRequest:
            self._unlock()
            raise
        self._adopt(scans)
        self._index.on_change = self._on_change
        metrics.PENDING.set_function(lambda: len(self._writer.backlog) + len(self._writer.writes))
        self._tasks.spawn(self._writer.run())
        for drive in self._drives:
            self._tasks.spawn(self._keep_inspecting(drive))

    async def drain(self) -> None:
        """Write all that is pending."""
        await self._writer.drain()
        await self._writer.flush(None)

    async def close(self, deadline_s: float) -> None:
        """Write what is pending, for up to `deadline_s`."""
        ends_s = time.monotonic() + deadline_s
        drain = self._tasks.spawn(self.drain())
        drained, _ = await asyncio.wait([drain], timeout=deadline_s)
        if not drained:
            log.warning("disk tier: stopping with %d chunks unwritten", len(self._writer.backlog))
        await self._tasks.cancel()
        await self._reader.close(max(0.0, ends_s - time.monotonic()))
        self._writer.close()
        if drained:  # otherwise a thread may still be writing, and the locks last as long as the process
            self._unlock()

    def __contains__(self, key: bytes) -> bool:
        return key in self._index.places

    def __len__(self) -> int:
        return len(self._index.places)

    @property
    def evictions(self) -> int:
        return self._index.evictions

    def keys(self) -> list[bytes]:
        return list(self._index.places)

    def describe(self, key: bytes) -> tuple[bytes, bytes] | None:
        """A chunk's parent and tenant."""
        place = self._index.find(key)
        if place is None:
            return None
        record = place.record
        return record.parent, record.tenant

    def namespaces(self) -> list[Namespace]:
        return self._layouts.namespaces()

    def remember(self, namespace: Namespace) -> None:
        if self._layouts.remember(namespace):
            self._writer.save_layouts(self._layouts.pack())

    def write_behind(self, chunk: Chunk) -> None:
        """Write a cached chunk later, if it is still in host memory by then."""
        if chunk.key not in self._index.places:
            self._writer.backlog.add(chunk.key)
            self._writer.wake()

    async def read(self, chunk: Chunk) -> bool:
        """Fill and verify a reserved chunk. Even when cancelled, this ends only once nothing can write there."""
        return await self._reader.read(chunk)

    def touch(self, keys: Iterable[bytes]) -> None:
        self._index.touch(keys)

    def remove(self, key: bytes) -> bool:
        """Return whether the chunk was on disk. A write of it that is pending or in flight is called off."""
        self._writer.cancel(key)
        self._writer.wake()
        return self._index.remove(key)

    async def sync(self) -> None:
        """Make every removal so far survive a crash."""
        for drive in self._drives:
            drive.missed_a_removal |= drive.directory is None
        if failed := await self._writer.flush(SYNC_DEADLINE_S):
            raise Unavailable(
                f"removed chunks may return at a restart: {failed[0].error or 'the disk is gone or slow'}"
            )

    def status(self) -> TierStatus:
        used_bytes = sum(drive.used_bytes + drive.layouts_bytes for drive in self._drives)
        writing_bytes = sum(write.place.slab.slot_bytes for write in self._writer.writes.values())
        return TierStatus(
            tier=DISK,
            device=", ".join(os.fsencode(drive.path).decode(errors="replace") for drive in self._drives),
            chunks=len(self),
            capacity_bytes=self._capacity_bytes,
            free_bytes=max(0, self._capacity_bytes - used_bytes),
            writing_bytes=writing_bytes,
            cached_bytes=used_bytes - writing_bytes,
            ready_bytes=self._capacity_bytes - sum(drive.share_bytes for drive in self._drives if not drive.directory),
            error="; ".join(drive.error for drive in self._drives if drive.error),
        )

    def _adopt(self, scans: dict[Drive, Scan]) -> None:
        chunks = sorted((chunk for found in scans.values() for chunk in found.chunks), key=operator.itemgetter(0))
        self._index.adopt(((drive, slab) for drive, found in scans.items() for slab in found.slabs), chunks)
        for drive, found in scans.items():
            for namespace in found.namespaces:
                self._layouts.remember(namespace)
            if found.damaged:
                drive.report_damage(found.damaged)
        self._writer.save_layouts(self._layouts.pack())

    async def _keep_inspecting(self, drive: Drive) -> None:
        while True:
            await asyncio.sleep(INSPECT_S)
            if (directory := drive.directory) is None:
                await self._reopen(drive)
            elif await asyncio.to_thread(directory.is_in_place):
                await self._drop_deleted_slabs(drive, directory)
            else:
                await self._let_go(drive, directory)
            self._writer.wake()

    async def _drop_deleted_slabs(self, drive: Drive, directory: Directory) -> None:
        """Notice deleted files before a lookup promises their chunks."""
        expected = {name for name, slab in drive.slabs.items() if slab.exists}
        with contextlib.suppress(OSError, InvalidRequest):
            deleted = expected.difference(await asyncio.to_thread(directory.our_files))
            if deleted and drive.updating:  # it may have slots there
                await asyncio.wait([drive.updating])
            for name in () if drive.updating else deleted & drive.slabs.keys():
                if lost := self._index.drop_slab(drive, drive.slabs[name]):
                    drive.report_damage(lost)

    async def _let_go(self, drive: Drive, directory: Directory) -> None:
        drive.directory = None
        with contextlib.closing(directory):
            if drive.updating:
                await asyncio.wait([drive.updating])
        for slab in list(drive.slabs.values()):
            self._index.drop_slab(drive, slab)
            await asyncio.sleep(0)  # a million chunks at once would stall the node
        drive.fault = f"the directory {str(drive.path)!r} is gone; it will be used again once it is back"
        drive.report("vanished", drive.fault)

    async def _reopen(self, drive: Drive) -> None:
        # It is not created again: if its file system was unmounted, that would fill the one beneath.
        with contextlib.suppress(InvalidRequest):
            drive.directory, found = await asyncio.to_thread(open_directory, drive.path, create=False)
            if drive.missed_a_removal:
                found.forget_chunks()
            drive.recover()
            self._adopt({drive: found})
            log.info("disk tier: %r is back", str(drive.path))

    def _unlock(self) -> None:
        for drive in self._drives:
            if drive.directory:
                drive.directory.close()
                drive.directory = None
