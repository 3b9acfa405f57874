"""A slab: one file of equal slots, behind a table with a record for each."""

import itertools

from kvmesh_node.core.chunk import padded
from kvmesh_node.disk.format import RECORD_BYTES

_ids = itertools.count()


class Slab:
    """The bookkeeping of a slab. It runs ahead of the file, which the writer brings up to date."""

    def __init__(self, name: str, chunk_bytes: int, slots: int) -> None:
        self.id = next(_ids)
        self.name = name
        self.chunk_bytes = chunk_bytes
        self.slot_bytes = padded(chunk_bytes)
        self.slots = slots
        self.table_bytes = padded(slots * RECORD_BYTES)
        self.table = bytearray(self.table_bytes)
        """Records stay packed, since a million objects would slow every garbage collection."""
        self.free = list(reversed(range(slots)))
        """A stack. A new slab fills from the front, and a slot that was just freed is overwritten in place."""
        self.stale: set[int] = set()
        """Slots that were freed here, and not yet in the file."""
        self.exists = False

    @property
    def taken(self) -> int:
        return self.slots - len(self.free)

    @property
    def used_bytes(self) -> int:
        taken = self.taken
        return self.table_bytes + taken * self.slot_bytes if taken else 0

    @property
    def next_slot_bytes(self) -> int:
        """What taking one more slot adds to `used_bytes`."""
        return self.slot_bytes if self.taken else self.slot_bytes + self.table_bytes

    def position(self, slot: int) -> int:
        return self.table_bytes + slot * self.slot_bytes

    def set_record(self, slot: int, packed: bytes) -> None:
        self.table[slot * RECORD_BYTES : (slot + 1) * RECORD_BYTES] = packed
