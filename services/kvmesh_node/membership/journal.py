"""What a node has yet to tell the cluster about its chunks. No I/O."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from kvmesh_api.keys import placement_ids_of_keys
from kvmesh_api.reports import MAX_ENTRY_IDS
from kvmesh_api.v1.controller_pb2 import JournalPosition
from kvmesh_api.v1.model_pb2 import DISK, HOST, EngineStatus, Namespace
from kvmesh_api.v1.records_pb2 import JournalEntry

MAX_CHANGES = 1 << 19
"""Past this many unsent changes, it is cheaper to start again."""

_ENTRY_WEIGHT = 64
"""What an entry costs etcd beyond its ids, counted in ids."""
_MIN_FOLD_WEIGHT = 8192


class Contents(Protocol):
    """What a node has now."""

    def tier_of(self, key: bytes) -> int:
        """HOST, else DISK, else 0."""

    def host_keys(self) -> list[bytes]:
        """A new list, which the caller may change. So is `disk_keys`."""

    def disk_keys(self) -> list[bytes]: ...

    def namespaces(self) -> Sequence[Namespace]: ...

    def engines(self) -> Sequence[EngineStatus]: ...


class Journal:
    """Turns changed keys into numbered entries, one at a time, and a snapshot whenever they outweigh the last one.

    It remembers keys and not what happened to them. An entry gives each key's tier at the time of sending, so sending
    a key again is always right, and a snapshot can go out in parts between other entries.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._changes: deque[bytes] = deque()
        self._recording = False
        self._unacknowledged: list[bytes] = []
        self._position: JournalPosition | None = None
        self._epoch = self._number = 0
        self._snapshot: list[bytes] = []
        self._unlisted: list[Callable[[], list[bytes]]] = []
        self._fold_start = 0
        self._snapshot_turn = False
        self._weight = self._snapshot_weight = 0

    @property
    def position(self) -> JournalPosition | None:
        """Where a new stream can carry on. None if the cluster must be told everything again."""
        return self._position if self._recording else None

    @property
    def overflowed(self) -> bool:
        """Whether changes have been dropped since `begin`."""
        return not self._recording

    @property
    def backlog(self) -> int:
        """Roughly, the keys that are waiting."""
        return len(self._changes) + len(self._snapshot) + len(self._unlisted) + bool(self._fold_start)

    def changed(self, key: bytes) -> None:
        if self._recording:
            self._changes.append(key)
            if len(self._changes) > MAX_CHANGES:
                self._recording = False

    def begin(self, epoch: int, resumed: bool) -> None:
        """Start on a new stream, either from `position` or from nothing."""
        self._epoch = epoch
        if resumed and self._position:
            self._number = self._position.number
            self._changes.extend(self._unacknowledged)
        else:
            self._recording, self._position = True, None
            self._number = self._fold_start = 0
            self._changes.clear()
            self._start_snapshot()
        self._unacknowledged = []

    def next_entry(self) -> JournalEntry | None:
        """The entry to send, if any. Call `acknowledge` or `begin` before asking again."""
        number = self._number + 1
        if self._weight > max(self._snapshot_weight, _MIN_FOLD_WEIGHT) and not self._snapshotting:
            self._fold_start = number
            self._start_snapshot()
        self._snapshot_turn = self._snapshotting and not (self._snapshot_turn and self._changes)
        if self._snapshot_turn:
            return self._snapshot_entry(number)
        if not self._changes:
            return None
        take = self._changes.popleft
        keys = [take() for _ in range(min(len(self._changes), MAX_ENTRY_IDS))]
        self._weight += len(keys) + _ENTRY_WEIGHT
        return self._entry(number, list(dict.fromkeys(keys)))

    def acknowledge(self, entry: JournalEntry) -> None:
        self._number, self._unacknowledged = entry.number, []
        self._position = JournalPosition(epoch=self._epoch, number=entry.number)

    @property
    def _snapshotting(self) -> bool:
        return bool(self._snapshot or self._unlisted or self._fold_start)

    def _start_snapshot(self) -> None:
        # The tiers are listed one at a time, since copying a million keys takes the loop some milliseconds. A key
        # that moves between them meanwhile is among the changes.
        self._snapshot, self._unlisted = [], [self._contents.disk_keys, self._contents.host_keys]
        self._weight = self._snapshot_weight = 0

    def _snapshot_entry(self, number: int) -> JournalEntry:
        while not self._snapshot and self._unlisted:
            self._snapshot = self._unlisted.pop()()
        keys = self._snapshot[-MAX_ENTRY_IDS:]
        del self._snapshot[-MAX_ENTRY_IDS:]
        self._snapshot_weight += len(keys)
        entry = self._entry(number, keys)
        entry.restates = bool(self._fold_start)
        if not keys:
            entry.snapshot_start, self._fold_start = self._fold_start, 0
        return entry

    def _entry(self, number: int, keys: list[bytes]) -> JournalEntry:
        self._unacknowledged = keys
        ids = placement_ids_of_keys(b"".join(keys)).astype("<u8", copy=False)
        tiers = np.frombuffer(bytes(map(self._contents.tier_of, keys)), np.uint8)
        host, disk, removed = (ids[tiers == tier].tobytes() for tier in (HOST, DISK, 0))
        return JournalEntry(number=number, host=host, disk=disk, removed=removed)
