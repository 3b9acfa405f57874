"""A drive: one directory's share of the tier, its free slots and its health."""

import asyncio
import errno
import logging
import math
import secrets
from collections.abc import Callable
from pathlib import Path

from kvmesh_api.limits import TRANSFER_DEADLINE_S
from kvmesh_node.core.chunk import padded
from kvmesh_node.disk import metrics
from kvmesh_node.disk.directory import Directory
from kvmesh_node.disk.format import MAX_SLOTS, RECORD_BYTES, slab_name
from kvmesh_node.disk.slab import Slab

log = logging.getLogger(__name__)

RETRY_S = 10.0
_QUIET_S = 600.0
_MAX_SLAB_BYTES = 1 << 30
_MIN_SLABS = 16


class Drive:
    def __init__(self, path: Path, share_bytes: int, clock: Callable[[], float]) -> None:
        self.path = path
        self.share_bytes = share_bytes
        self.directory: Directory | None = None
        self.used_bytes = 0
        self.layouts_bytes = 0
        self.slabs: dict[str, Slab] = {}
        self.changed: set[Slab] = set()
        """Slabs whose files are out of date."""
        self.unflushed: set[str] = set()
        """Files in which records were erased since the last sync."""
        self.updating: asyncio.Future[None] | None = None
        """The thread that is changing its files."""
        self.missed_a_removal = False
        self.fault = ""
        self._overdue: asyncio.Future[None] | None = None
        self._clock = clock
        self._with_room: dict[int, dict[Slab, None]] = {}
        self._reads = 0
        self._progress_s = 0.0
        self._full_at_bytes = 0
        self._full_until_s = self._resting_until_s = -math.inf
        self._logged_s: dict[str, float] = {}

    @property
    def error(self) -> str:
        if self.updating and self.updating is self._overdue:
            return f"writes to {str(self.path)!r} have stalled; it is given no more until they end"
        return self.fault

    @property
    def is_writable(self) -> bool:
        return self.directory is not None and not self.updating and self._clock() >= self._resting_until_s

    @property
    def is_full(self) -> bool:
        """Whether the file system lately ran out of space. The drive then recycles the slots that it has."""
        return self._clock() < self._full_until_s

    @property
    def is_stalled(self) -> bool:
        """A read cannot be called off, so each further one would tie up more host memory."""
        return self._reads > 0 and self._clock() - self._progress_s > TRANSFER_DEADLINE_S

    @property
    def limit_bytes(self) -> int:
        return self._full_at_bytes if self.is_full else self.share_bytes - self.layouts_bytes

    def could_hold(self, chunk_bytes: int) -> bool:
        """Whether evicting everything would make room."""
        return self.is_writable and self._first_slot_bytes(chunk_bytes) <= self.limit_bytes

    def room_after(self, chunk_bytes: int) -> int:
        slab = self._slab_with_room(chunk_bytes)
        cost_bytes = slab.next_slot_bytes if slab else self._first_slot_bytes(chunk_bytes)
        return self.limit_bytes - self.used_bytes - cost_bytes

    def take(self, chunk_bytes: int) -> tuple[Slab, int]:
        slab = self._slab_with_room(chunk_bytes)
        if slab is None:
            slots = self._slots_in_new_slab(chunk_bytes)
            slab = Slab(slab_name(chunk_bytes, slots, secrets.randbits(48)), chunk_bytes, slots)
            self.add(slab)
        self.used_bytes += slab.next_slot_bytes
        slot = slab.free.pop()
        if not slab.free:
            del self._with_room[chunk_bytes][slab]
        return slab, slot

    def free(self, slab: Slab, slot: int) -> None:
        self.used_bytes -= slab.used_bytes
        slab.free.append(slot)
        self.used_bytes += slab.used_bytes
        slab.stale.add(slot)
        self.changed.add(slab)
        self._with_room.setdefault(slab.chunk_bytes, {})[slab] = None

    def add(self, slab: Slab) -> None:
        self.slabs[slab.name] = slab
        self.used_bytes += slab.used_bytes
        if slab.free:
            self._with_room.setdefault(slab.chunk_bytes, {})[slab] = None
        if slab.stale or not slab.taken:
            self.changed.add(slab)

    def discard(self, slab: Slab) -> None:
        del self.slabs[slab.name]
        self.used_bytes -= slab.used_bytes
        self.changed.discard(slab)
        self._with_room.get(slab.chunk_bytes, {}).pop(slab, None)

    def read_started(self) -> None:
        if not self._reads:
            self._progress_s = self._clock()
        self._reads += 1

    def read_ended(self) -> None:
        self._reads -= 1
        self._progress_s = self._clock()

    def failed(self, error: OSError) -> None:
        """A write failed. Ask less of the drive for a while."""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            self._full_at_bytes, self._full_until_s = self.used_bytes, self._clock() + RETRY_S
            self.fault = f"{str(self.path)!r} is full; free some space, or lower --disk-size"
            self.report("full", self.error)
        else:
            self.fault = f"cannot write to {str(self.path)!r}: {error.strerror}"
            self.report("io", self.error)
            self.rest()

    def fell_behind(self) -> None:
        self._overdue = self.updating
        self.report("io", self.error)

    def rest(self) -> None:
        self._resting_until_s = self._clock() + RETRY_S

    def recover(self) -> None:
        self.fault, self.missed_a_removal = "", False
        self._full_until_s = self._resting_until_s = -math.inf

    def report(self, kind: str, message: str, count: int = 1) -> None:
        """Count every fault, and log a run of them once."""
        metrics.ERRORS[kind].inc(count)
        if self._clock() - self._logged_s.get(kind, -math.inf) > _QUIET_S:
            log.warning("disk tier: %s", message)
        self._logged_s[kind] = self._clock()

    def report_damage(self, count: int = 1) -> None:
        self.report("damaged", f"dropped damaged or missing data in {str(self.path)!r}; it will be recomputed", count)

    def _slab_with_room(self, chunk_bytes: int) -> Slab | None:
        return next(reversed(self._with_room.get(chunk_bytes, {})), None)

    def _slots_in_new_slab(self, chunk_bytes: int) -> int:
        slab_bytes = min(_MAX_SLAB_BYTES, self.share_bytes // _MIN_SLABS)
        return max(1, min(MAX_SLOTS, slab_bytes // padded(chunk_bytes)))

    def _first_slot_bytes(self, chunk_bytes: int) -> int:
        return padded(self._slots_in_new_slab(chunk_bytes) * RECORD_BYTES) + padded(chunk_bytes)
