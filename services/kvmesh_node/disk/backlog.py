"""The chunks that wait to be written, and which of them go next. No I/O."""

from collections import OrderedDict

from kvmesh_node.core.chunk import Chunk, padded
from kvmesh_node.core.tier import MemoryTier
from kvmesh_node.disk import metrics
from kvmesh_node.disk.format import needed_parent
from kvmesh_node.disk.index import Index, Place

_MAX_KEYS = 1 << 20
_BATCH_BYTES = 64 << 20
_BATCH_CHUNKS = 256
_HOST_SHARE = 16


class Backlog:
    """It keeps keys and no holds, so a slow disk costs writes and never host memory."""

    def __init__(self, host: MemoryTier, index: Index) -> None:
        self._host = host
        self._index = index
        self._keys: OrderedDict[bytes, None] = OrderedDict()
        self._tried: set[bytes] = set()
        self._batch_bytes = min(_BATCH_BYTES, host.capacity_bytes // _HOST_SHARE)

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: bytes) -> None:
        self._keys[key] = None
        if len(self._keys) > _MAX_KEYS:
            self._keys.popitem(last=False)
            metrics.SKIPPED["behind"].inc()

    def discard(self, key: bytes) -> None:
        self._keys.pop(key, None)

    def next_batch(self, in_flight: dict[bytes, tuple[Chunk, Place]]) -> list[tuple[Chunk, Place]]:
        """The oldest chunks that are still in host memory and not in flight, each with a reserved slot."""
        batch, size_bytes = dict(in_flight), 0
        for _ in range(_BATCH_CHUNKS):
            if not self._keys or (size_bytes and size_bytes >= self._batch_bytes):
                break
            key, _ = self._keys.popitem(last=False)
            chunk = self._host.chunks.get(key)
            if key in self._index.places or key in batch:
                continue
            if chunk is None:
                metrics.SKIPPED["behind"].inc()
            elif place := self._place(chunk, batch):
                batch[key] = chunk, place
                size_bytes += padded(chunk.size_bytes)
        if not self._keys or len(self._tried) > _MAX_KEYS:
            self._tried.clear()
        return list(batch.values())[len(in_flight) :]

    def _place(self, chunk: Chunk, batch: dict[bytes, tuple[Chunk, Place]]) -> Place | None:
        parent = needed_parent(chunk.key, chunk.parent, chunk.chained)
        orphan = parent is not None and parent not in self._index.places and parent not in batch
        if parent and orphan and parent in self._host.chunks and chunk.key not in self._tried:
            # The prefix stayed in host memory while it fell off the disk. It goes back first, with one try.
            self._tried.add(chunk.key)
            if parent not in self._tried:
                for key in (chunk.key, parent):
                    self._keys[key] = None
                    self._keys.move_to_end(key, last=False)
                return None
        if self._closes_a_loop(chunk.key, parent, batch):
            return None
        # An orphan helps only together with a peer's prefix, which is not worth a whole chunk of our own.
        place = self._index.reserve(chunk.size_bytes, parent, evict=not orphan)
        if place is None:
            self._tried.add(chunk.key)
            metrics.SKIPPED["no_room"].inc()
        return place

    def _closes_a_loop(self, key: bytes, ancestor: bytes | None, batch: dict[bytes, tuple[Chunk, Place]]) -> bool:
        """An engine's own hashes may repeat, and chunks that needed each other could never be evicted."""
        if not self._index.is_needed(key):
            return ancestor == key
        while ancestor and ancestor != key:
            place = self._index.find(ancestor)
            if place is None and ancestor not in batch:
                return False
            link = place.record if place else batch[ancestor][0]
            ancestor = needed_parent(ancestor, link.parent, link.chained)
        return ancestor == key
