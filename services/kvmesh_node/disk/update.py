"""Bringing one directory up to date, on a thread, in an order that is safe to interrupt anywhere."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvmesh_node.checksums import checksum
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.disk.directory import Directory, punch_hole, write_all
from kvmesh_node.disk.format import LAYOUTS_NAME, NEXT_LAYOUTS_NAME, RECORD_BYTES, VERSION, Record
from kvmesh_node.disk.index import Place
from kvmesh_node.disk.pages import without_padding
from kvmesh_node.disk.slab import Slab


@dataclass(slots=True)
class Write:
    chunk: Chunk
    place: Place
    pages: list[memoryview]
    record: Record | None = None
    """Set once the chunk is on disk."""
    cancelled: bool = False


@dataclass
class Update:
    directory: Directory
    deletions: list[Slab] = field(default_factory=list)
    erasures: dict[Slab, set[int]] = field(default_factory=dict)
    writes: dict[Slab, dict[int, Write]] = field(default_factory=dict)
    layouts: bytes | None = None
    flush: set[str] | None = None
    # The outcome:
    removed: bool = False
    missing: set[Slab] = field(default_factory=set)
    error: OSError | None = None

    def apply(self) -> None:
        """A record is erased before its slot is reused, and written after its chunk. Space is freed first."""
        try:
            for slab in self.deletions:
                self.directory.delete(slab.name)
            for slab, slots in self.erasures.items():
                with self._unless_missing(slab):
                    self._erase(slab, slots)
            if self.flush is not None:
                self.directory.flush(self.flush)
            self.removed = True
            for slab, writes in self.writes.items():
                with self._unless_missing(slab):
                    self._write(slab, writes)
            if self.layouts is not None:
                self.directory.replace(LAYOUTS_NAME, NEXT_LAYOUTS_NAME, self.layouts)
                self.layouts = None
        except OSError as error:
            self.error = error

    @contextlib.contextmanager
    def _unless_missing(self, slab: Slab) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if not slab.exists:
                raise
            self.missing.add(slab)

    def _erase(self, slab: Slab, slots: set[int]) -> None:
        if not slab.exists:
            return
        with self.directory.open(slab.name, os.O_WRONLY) as fd:
            for run in _runs(slots):
                write_all(fd, [memoryview(bytes(len(run) * RECORD_BYTES))], run.start * RECORD_BYTES)
            for run in _runs(slots.difference(self.writes.get(slab, ()))):
                punch_hole(fd, slab.position(run.start), len(run) * slab.slot_bytes)

    def _write(self, slab: Slab, writes: dict[int, Write]) -> None:
        creation = 0 if slab.exists else os.O_CREAT | os.O_EXCL
        with self.directory.open(slab.name, os.O_WRONLY | creation) as table_fd:
            if creation:
                slab.exists = True
                # With the whole table allocated, erasing a record needs no space on a full disk.
                write_all(table_fd, [memoryview(bytes(slab.table_bytes))], 0)
            with self.directory.open(slab.name, os.O_WRONLY, direct=True) as data_fd:
                for run in _runs(set(writes)):
                    _write_run(table_fd, data_fd, [writes[slot] for slot in run])


def _write_run(table_fd: int, data_fd: int, writes: list[Write]) -> None:
    _, slab, slot = writes[0].place
    records = [_prepare(write) for write in writes]
    try:
        write_all(data_fd, [view for write in writes for view in write.pages], slab.position(slot))
    except OSError:
        if len(writes) == 1:
            raise
        for write in writes:  # keep as many as still fit
            _write_run(table_fd, data_fd, [write])
        return
    write_all(table_fd, [memoryview(b"".join(record.pack() for record in records))], slot * RECORD_BYTES)
    for write, record in zip(writes, records, strict=True):
        write.record = record


def _prepare(write: Write) -> Record:
    chunk = write.chunk
    payload = without_padding(write.pages, chunk.size_bytes)
    # The padding holds whatever was in the arena before, which may be another tenant's.
    padding = write.pages[-1][len(payload[-1]) :]
    padding[:] = bytes(len(padding))
    if chunk.checksum is None:
        chunk.checksum = checksum(chunk.key, payload)
    return Record(
        VERSION, chunk.chained, chunk.key, chunk.parent, chunk.tenant, chunk.size_bytes, chunk.checksum, time.time_ns()
    )


def _runs(slots: set[int]) -> list[range]:
    starts = sorted(slot for slot in slots if slot - 1 not in slots)
    ends = sorted(slot + 1 for slot in slots if slot + 1 not in slots)
    return list(map(range, starts, ends))
