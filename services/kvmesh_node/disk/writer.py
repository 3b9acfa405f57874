"""The one task that changes files: it writes the backlog and erases what was removed, a batch at a time."""

import asyncio
from collections import defaultdict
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

PATIENCE_S = 5.0
"""How long a batch waits for a drive, before the others go on without it."""


class Writer:
    """A drive has one update at a time, so its files see changes in the order in which the index made them."""

    def __init__(self, arena: Arena, host: MemoryTier, index: Index, on_release: Callable[[], None]) -> None:
        self.backlog = Backlog(host, index)
        self.writes: dict[bytes, Write] = {}
        """Those in flight."""
        self._arena = arena
        self._host = host
        self._index = index
        self._on_release = on_release
        self._layouts: dict[Drive, bytes] = {}
        self._flushes: dict[Drive, asyncio.Future[bool]] = {}
        self._threads = ThreadPoolExecutor(len(index.drives), "disk-write")
        self._wake, self._idle = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._can_take_backlog or any(map(self._is_out_of_date, self._index.drives)):
                await self._write_batch()
                await asyncio.sleep(0)  # a batch may have had nothing to wait for
            if not any(drive.updating for drive in self._index.drives):
                self._idle.set()

    def wake(self) -> None:
        self._idle.clear()
        self._wake.set()

    def cancel(self, key: bytes) -> None:
        self.backlog.discard(key)
        if write := self.writes.get(key):
            write.cancelled = True

    def save_layouts(self, packed: bytes) -> None:
        for drive in self._index.drives:
            drive.layouts_bytes = padded(len(packed))
            self._layouts[drive] = packed
        self._index.shrink()
        self.wake()

    async def drain(self) -> None:
        """Returns when nothing is left to write."""
        self.wake()
        await self._idle.wait()

    async def flush(self, deadline_s: float | None) -> list[Drive]:
        """Make all removals so far durable, and return the drives that have not."""
        pending = asyncio.get_running_loop().create_future
        asked = {drive: self._flushes.setdefault(drive, pending()) for drive in self._index.drives if drive.directory}
        self.wake()
        if asked:
            await asyncio.wait(asked.values(), timeout=deadline_s)
        return [drive for drive, flushed in asked.items() if not (flushed.done() and flushed.result())]

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    @property
    def _can_take_backlog(self) -> bool:
        """With no drive to go to, the backlog is dropped, unless one is merely slow."""
        drives = self._index.drives
        slow = any(drive.updating for drive in drives)
        return bool(self.backlog) and (not slow or any(drive.is_writable for drive in drives))

    def _is_out_of_date(self, drive: Drive) -> bool:
        if drive in self._flushes:
            return not drive.updating
        return drive.is_writable and bool(drive.changed or (drive in self._layouts and not drive.is_full))

    async def _write_batch(self) -> None:
        writes: dict[Drive, list[Write]] = defaultdict(list)
        in_flight = {key: (write.chunk, write.place) for key, write in self.writes.items()}
        for chunk, place in self.backlog.next_batch(in_flight) if self._can_take_backlog else ():
            self._host.hold(chunk)
            write = self.writes[chunk.key] = Write(chunk, place, pages_of(self._arena, chunk))
            writes[place.drive].append(write)
        due = [drive for drive in self._index.drives if drive in writes or self._is_out_of_date(drive)]
        started = [updating for drive in due if (updating := self._start(drive, writes[drive]))]
        if started:
            await asyncio.wait(started, timeout=PATIENCE_S)
        for drive in due:
            if drive.updating:
                drive.fell_behind()

    def _start(self, drive: Drive, writes: list[Write]) -> "asyncio.Future[None] | None":
        flushed = self._flushes.pop(drive, None)
        if drive.directory is None:
            if flushed:
                flushed.set_result(False)
            return None
        update = Update(drive.directory, layouts=None if drive.is_full else self._layouts.pop(drive, None))
        self._add_removals(drive, update)
        if flushed and drive.unflushed:
            update.flush = drive.unflushed
        for write in writes:
            update.writes.setdefault(write.place.slab, {})[write.place.slot] = write

        def settle(updating: asyncio.Future[None]) -> None:
            drive.updating = None
            for write in writes:
                self._settle_write(write)
            self._settle_update(drive, update)
            if flushed:
                flushed.set_result(update.removed)
            if writes:
                self._on_release()
            self.wake()
            updating.result()

        drive.updating = asyncio.get_running_loop().run_in_executor(self._threads, update.apply)
        drive.updating.add_done_callback(settle)
        return drive.updating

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
        del self.writes[chunk.key]
        # A directory that has come back meanwhile may have brought the chunk with it.
        wanted = not write.cancelled and chunk.state is State.CACHED and chunk.key not in self._index.places
        if write.record and wanted:
            self._index.commit(write.place, write.record)
            metrics.WRITTEN_BYTES.inc(chunk.size_bytes)
        else:
            self._index.abort(write.place, needed_parent(chunk.key, chunk.parent, chunk.chained))
            metrics.SKIPPED["failed"].inc(write.record is None)
            if self._host.chunks.get(chunk.key, chunk) is not chunk:
                self.backlog.add(chunk.key)  # it was removed, and stored again while this write was in the way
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
            drive.fault = ""
