"""The one task that changes files: it writes the backlog and erases what was removed, a batch at a time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kvmesh_node.core.chunk import State, padded
from kvmesh_node.core.tier import MemoryTier
from kvmesh_node.disk import metrics
from kvmesh_node.disk.backlog import Backlog
from kvmesh_node.disk.drive import Drive
from kvmesh_node.disk.format import needed_parent
from kvmesh_node.disk.index import Index
from kvmesh_node.disk.pages import pages_of
from kvmesh_node.disk.update import Update, Write
from kvmesh_ops.arena import Arena


class Writer:
    """Batches never overlap, so the files see changes in the order in which the index made them."""

    def __init__(self, arena: Arena, host: MemoryTier, index: Index, on_release: Callable[[], None]) -> None:
        self.backlog = Backlog(host, index)
        self.writes: dict[bytes, Write] = {}
        """The batch in flight."""
        self._arena = arena
        self._host = host
        self._index = index
        self._on_release = on_release
        self._layouts: dict[Drive, bytes] = {}
        self._threads = ThreadPoolExecutor(len(index.drives), "disk-write")

    @property
    def has_work(self) -> bool:
        return bool(self.backlog) or any(
            drive.is_writable and (drive.changed or (drive in self._layouts and not drive.is_full))
            for drive in self._index.drives
        )

    def cancel(self, key: bytes) -> None:
        self.backlog.discard(key)
        if write := self.writes.get(key):
            write.cancelled = True

    def save_layouts(self, packed: bytes) -> None:
        for drive in self._index.drives:
            drive.layouts_bytes = padded(len(packed))
            self._layouts[drive] = packed
        self._index.shrink()

    async def write_batch(self) -> None:
        updates = {drive: Update(drive.directory) for drive in self._index.drives if drive.directory}
        for chunk, place in self.backlog.next_batch():
            self._host.hold(chunk)
            write = self.writes[chunk.key] = Write(chunk, place, pages_of(self._arena, chunk))
            updates[place.drive].writes.setdefault(place.slab, {})[place.slot] = write
        await self._apply({drive: update for drive, update in updates.items() if update.writes or drive.is_writable})

    async def flush(self) -> list[Drive]:
        """Make all removals durable, and return the drives that failed to."""
        updates = {
            drive: Update(drive.directory, flush=drive.unflushed)
            for drive in self._index.drives
            if drive.directory and (drive.changed or drive.unflushed)
        }
        await self._apply(updates)
        return [drive for drive, update in updates.items() if not update.removed]

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def _apply(self, updates: dict[Drive, Update]) -> None:
        for drive, update in updates.items():
            self._add_removals(drive, update)
            update.layouts = None if drive.is_full else self._layouts.pop(drive, None)
        loop = asyncio.get_running_loop()
        await asyncio.gather(*(loop.run_in_executor(self._threads, update.apply) for update in updates.values()))
        writes, self.writes = self.writes, {}
        for write in writes.values():
            self._settle_write(write)
        for drive, update in updates.items():
            self._settle_update(drive, update)
        if writes:
            self._on_release()

    def _add_removals(self, drive: Drive, update: Update) -> None:
        changed, drive.changed = drive.changed, set()
        for slab in changed:
            if not slab.taken:
                update.deletions.append(slab)
            elif slab.stale:
                update.erasures[slab], slab.stale = slab.stale, set()
            else:
                continue
            drive.unflushed.add(slab.name)

    def _settle_write(self, write: Write) -> None:
        chunk = write.chunk
        if write.record and not write.cancelled and chunk.state is State.CACHED:
            self._index.commit(write.place, write.record)
            metrics.WRITTEN_BYTES.inc(chunk.size_bytes)
        else:
            self._index.abort(write.place, needed_parent(chunk.key, chunk.parent, chunk.chained))
            metrics.SKIPPED["failed"].inc(write.record is None)
        self._host.release(chunk)

    def _settle_update(self, drive: Drive, update: Update) -> None:
        if update.removed:
            for slab in update.deletions:
                self._index.drop_slab(drive, slab)
                drive.unflushed.discard(slab.name)
            if update.flush is not None:
                drive.unflushed.clear()
        else:
            for slab, slots in update.erasures.items():
                slab.stale |= slots
            drive.changed.update(update.deletions, update.erasures)
            drive.rest()
        for slab in update.missing:
            drive.report_damage(self._index.drop_slab(drive, slab))
            for write in update.writes.get(slab, {}).values():
                if not write.cancelled:
                    self.backlog.add(write.chunk.key)
        if update.layouts is not None:
            self._layouts.setdefault(drive, update.layouts)
        if isinstance(update.error, FileNotFoundError):
            drive.rest()  # the directory is gone, which the next inspection reports
        elif update.error:
            drive.failed(update.error)
        elif update.writes and not drive.is_full:
            drive.error = ""
