"""Which chunk lies in which slot, and making room for more. No I/O."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from kvmesh_node.disk.drive import Drive
from kvmesh_node.disk.format import MAX_SLOTS, Record, needed_parent, unpack_record
from kvmesh_node.disk.order import EvictionOrder
from kvmesh_node.disk.slab import Slab

Found = tuple[int, bytes, bytes | None, int]
"""A chunk found at the start: when it was written, its key, the parent that it needs, and its packed place."""


class Place(NamedTuple):
    drive: Drive
    slab: Slab
    slot: int

    @property
    def record(self) -> Record:
        return unpack_record(self.slab.table, self.slot)


def pack_place(slab: Slab, slot: int) -> int:
    return slab.id * MAX_SLOTS + slot


class Index:
    def __init__(self, drives: list[Drive]) -> None:
        self.drives = drives
        self.places: dict[bytes, int] = {}
        """The finished chunks. Read-only for others."""
        self.evictions = 0
        self.on_change: Callable[[bytes, bool], None] = lambda key, present: None
        self._slabs: dict[int, tuple[Drive, Slab]] = {}
        self._order = EvictionOrder()

    def find(self, key: bytes) -> Place | None:
        packed = self.places.get(key)
        return None if packed is None else self._unpack(packed)

    def is_needed(self, key: bytes) -> bool:
        return self._order.is_needed(key)

    def touch(self, keys: Iterable[bytes]) -> None:
        places, touch = self.places, self._order.touch
        for key in keys:
            if key in places:
                touch(key)

    def reserve(self, size_bytes: int, parent: bytes | None, *, evict: bool) -> Place | None:
        """Take a slot on the drive with the most room, which stripes a prompt over all of them."""
        drives = [drive for drive in self.drives if drive.could_hold(size_bytes)]
        self._order.need(parent)
        while drives:
            drive = max(drives, key=lambda drive: drive.room_after(size_bytes))
            if drive.room_after(size_bytes) >= 0:
                slab, slot = drive.take(size_bytes)
                self._slabs[slab.id] = drive, slab
                return Place(drive, slab, slot)
            if not evict or not self._evict():
                break
        self._order.stop_needing(parent)
        return None

    def commit(self, place: Place, record: Record) -> None:
        place.slab.set_record(place.slot, record.pack())
        self._insert(record.key, pack_place(place.slab, place.slot))

    def abort(self, place: Place, parent: bytes | None) -> None:
        self._order.stop_needing(parent)
        place.drive.free(place.slab, place.slot)

    def remove(self, key: bytes) -> bool:
        place = self.find(key)
        if place is None:
            return False
        record = place.record
        del self.places[key]
        self._order.discard(key)
        self.abort(place, needed_parent(key, record.parent, record.chained))
        self.on_change(key, False)
        return True

    def adopt(self, slabs: Iterable[tuple[Drive, Slab]], chunks: list[Found]) -> None:
        """Take in what a scan found, oldest first."""
        for drive, slab in slabs:
            drive.add(slab)
            self._slabs[slab.id] = drive, slab
        for _, key, parent, packed in chunks:
            if key in self.places:
                self.abort(self._unpack(packed), None)
            else:
                self._order.need(parent)
                self._insert(key, packed)

    def shrink(self) -> None:
        """Evict until each drive is within its share, which may be smaller than when it was filled."""
        while any(drive.used_bytes > drive.limit_bytes for drive in self.drives) and self._evict():
            pass

    def drop_slab(self, drive: Drive, slab: Slab) -> int:
        """Forget a slab whose file is gone, and return how many chunks went with it."""
        if slab.name not in drive.slabs:
            return 0
        chunks = slab.taken
        for slot in range(slab.slots if chunks else 0):
            key = unpack_record(slab.table, slot).key
            if self.places.get(key) == pack_place(slab, slot):
                self.remove(key)
        drive.discard(slab)
        del self._slabs[slab.id]
        return chunks

    def _insert(self, key: bytes, packed: int) -> None:
        self.places[key] = packed
        self._order.add(key)
        self.on_change(key, True)

    def _unpack(self, packed: int) -> Place:
        slab_id, slot = divmod(packed, MAX_SLOTS)
        return Place(*self._slabs[slab_id], slot)

    def _evict(self) -> bool:
        key = self._order.victim()
        if key is None:
            return False
        self.evictions += 1
        return self.remove(key)
