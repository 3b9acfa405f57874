"""Reading chunks into the arena, with reads and checksums overlapped."""

import asyncio
import contextlib
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kvmesh_node.checksums import hasher
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.disk import metrics
from kvmesh_node.disk.directory import Directory, read_all
from kvmesh_node.disk.drive import Drive
from kvmesh_node.disk.index import Index, Place
from kvmesh_node.disk.pages import pages_of, without_padding
from kvmesh_node.disk.slab import Slab
from kvmesh_ops.arena import Arena

# A job is large enough to be worth a trip to a thread, and small enough to be hashed while still in the CPU's cache.
_JOB_BYTES = 4 << 20
_JOB_PARTS = 256
_THREADS_PER_DRIVE = 8
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class _Read:
    def __init__(self, chunk: Chunk, place: Place) -> None:
        self.chunk = chunk
        self.place = place
        self.record = place.record
        self.hash = hasher(chunk.key)
        self.error: Exception | None = None
        self.done = asyncio.Event()


@dataclass(slots=True)
class _Part:
    """Some or all of a chunk. Parts are read in any order and hashed in turn."""

    read: _Read
    position: int
    pages: memoryview
    payload: memoryview
    after: threading.Event | None = None
    hashed: threading.Event | None = None
    """None in a chunk's last part."""


@dataclass
class _Job:
    parts: list[_Part] = field(default_factory=list)
    size_bytes: int = 0


class Reader:
    def __init__(self, arena: Arena, index: Index) -> None:
        self._arena = arena
        self._index = index
        self._threads = {drive: ThreadPoolExecutor(_THREADS_PER_DRIVE, "disk-read") for drive in index.drives}
        self._jobs: dict[Drive, _Job] = {}
        self._running: set[asyncio.Future[None]] = set()
        self._closed = False

    async def read(self, chunk: Chunk) -> bool:
        place = self._index.find(chunk.key)
        if place is None or place.slab.chunk_bytes != chunk.size_bytes or self._closed:
            return False
        if place.drive.is_stalled:
            place.drive.report("io", f"reads from {str(place.drive.path)!r} have stalled; its chunks miss meanwhile")
            return False
        self._index.touch((chunk.key,))
        read = _Read(chunk, place)
        for part in self._parts_of(read):
            self._enqueue(place.drive, part)
        try:
            await read.done.wait()
        finally:
            while not read.done.is_set():  # a thread may still write to the chunk, so a cancellation has to wait
                with contextlib.suppress(asyncio.CancelledError):
                    await read.done.wait()
        return self._judge(read)

    async def close(self, deadline_s: float) -> None:
        self._closed = True
        self._submit_all()
        if self._running:
            await asyncio.wait(self._running, timeout=deadline_s)
        for threads in self._threads.values():
            threads.shutdown(wait=False)

    def _parts_of(self, read: _Read) -> list[_Part]:
        parts: list[_Part] = []
        position = read.place.slab.position(read.place.slot)
        pages = pages_of(self._arena, read.chunk)
        for extent, payload in zip(pages, without_padding(pages, read.chunk.size_bytes), strict=True):
            for at in range(0, len(extent), _JOB_BYTES):
                part = _Part(read, position + at, extent[at : at + _JOB_BYTES], payload[at : at + _JOB_BYTES])
                if parts:
                    part.after = parts[-1].hashed = threading.Event()
                parts.append(part)
            position += len(extent)
        return parts

    def _enqueue(self, drive: Drive, part: _Part) -> None:
        """Small reads that are asked for in one turn of the loop share a job."""
        if not self._jobs:
            asyncio.get_running_loop().call_soon(self._submit_all)
        job = self._jobs.setdefault(drive, _Job())
        job.parts.append(part)
        job.size_bytes += len(part.pages)
        if job.size_bytes >= _JOB_BYTES or len(job.parts) >= _JOB_PARTS:
            self._submit(drive)

    def _submit_all(self) -> None:
        for drive in list(self._jobs):
            self._submit(drive)

    def _submit(self, drive: Drive) -> None:
        parts = self._jobs.pop(drive).parts

        def finish(future: asyncio.Future[None]) -> None:
            self._running.discard(future)
            drive.read_ended()
            for part in parts:
                if part.hashed is None:
                    part.read.done.set()

        # Jobs start in order, so the part that a thread waits for is always in the hands of another.
        future = asyncio.get_running_loop().run_in_executor(self._threads[drive], _run, drive.directory, parts)
        self._running.add(future)
        drive.read_started()
        future.add_done_callback(finish)

    def _judge(self, read: _Read) -> bool:
        chunk, drive, error = read.chunk, read.place.drive, read.error
        place = self._index.find(chunk.key)
        if place != read.place or place.record != read.record:
            return False  # removed meanwhile, and its slot may have been reused
        if error is None and read.hash.intdigest() == read.record.checksum:
            chunk.checksum = read.record.checksum
            metrics.READ_BYTES.inc(chunk.size_bytes)
            return True
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            drive.report("io", f"cannot read from {str(drive.path)!r}: {error.strerror}")
        elif drive.directory:
            drive.report_damage()
            self._index.remove(chunk.key)
        return False


def _run(directory: Directory | None, parts: list[_Part]) -> None:
    for run in _adjacent(parts):
        _fill(directory, run)
    for part in parts:
        if part.after:
            part.after.wait()
        part.read.hash.update(part.payload)
        if part.hashed:
            part.hashed.set()


def _adjacent(parts: list[_Part]) -> list[list[_Part]]:
    runs: list[list[_Part]] = []
    end: tuple[Slab, int] | None = None
    for part in sorted(parts, key=lambda part: (part.read.place.slab.id, part.position)):
        slab = part.read.place.slab
        if end != (slab, part.position):
            runs.append([])
        runs[-1].append(part)
        end = slab, part.position + len(part.pages)
    return runs


def _fill(directory: Directory | None, run: list[_Part]) -> None:
    try:
        if directory is None:
            raise FileNotFoundError
        with directory.open(run[0].read.place.slab.name, os.O_RDONLY, direct=True) as fd:
            read_all(fd, [part.pages for part in run], run[0].position)
    except (OSError, EOFError) as error:
        if len(run) == 1:
            run[0].read.error = error
        else:
            for part in run:  # one bad sector must not cost its neighbours
                _fill(directory, [part])
