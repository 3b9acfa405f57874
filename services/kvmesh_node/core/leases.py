"""What lookups, hand-offs and pins have asked to keep."""

import heapq
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from kvmesh_node.core.chunk import Chunk, State
from kvmesh_node.core.tier import MemoryTier

MAX_LEASES = 1 << 16
MAX_LEASED_CHUNKS = 1 << 21  # Over all leases, counting a chunk once for each.

_LEASABLE = (State.CACHED, State.WRITING)


@dataclass(slots=True)
class _Lease:
    expires_at: float = 0.0
    chunks: set[Chunk] = field(default_factory=set)


class Leases:
    """A leased chunk is not evicted. It counts once against `cap_bytes`, however many leases it has."""

    def __init__(self, tier: MemoryTier, clock: Callable[[], float], cap_bytes: int) -> None:
        self.cap_bytes = cap_bytes
        self.leased_bytes = 0
        self._tier = tier
        self._clock = clock
        self._leases: dict[Hashable, _Lease] = {}
        self._counts: dict[Chunk, int] = {}
        self._entries = 0
        self._deadlines: list[tuple[float, int, Hashable]] = []  # A heap, in which outdated entries linger.
        self._tie_breaks = itertools.count()
        tier.on_lease_lost.append(self._forget)

    def __len__(self) -> int:
        return len(self._leases)

    def __contains__(self, lease_id: Hashable) -> bool:
        return lease_id in self._leases

    def grant(self, lease_id: Hashable, chunks: Sequence[Chunk], ttl_s: float) -> int:
        """Add cached or open chunks to a lease and restart its time. Returns how many leading ones fitted the caps."""
        if lease_id not in self._leases:
            if len(self._leases) >= MAX_LEASES:
                return 0
            self._leases[lease_id] = _Lease()
        self.renew(lease_id, ttl_s)
        kept = self._leases[lease_id].chunks
        before = len(kept)
        granted = self._keep(chunks[: MAX_LEASED_CHUNKS - self._entries], kept)
        self._entries += len(kept) - before
        return granted

    def renew(self, lease_id: Hashable, ttl_s: float) -> bool:
        """Restart a lease's time. False if it has ended."""
        lease = self._leases.get(lease_id)
        if lease is None:
            return False
        lease.expires_at = self._clock() + ttl_s
        heapq.heappush(self._deadlines, (lease.expires_at, next(self._tie_breaks), lease_id))
        if len(self._deadlines) > 2 * len(self._leases) + 64:
            self._deadlines = [(one.expires_at, next(self._tie_breaks), name) for name, one in self._leases.items()]
            heapq.heapify(self._deadlines)
        return True

    def release(self, lease_id: Hashable) -> int:
        """End a lease, and count the chunks that it still kept. Harmless twice, since it can race with expiry."""
        lease = self._leases.pop(lease_id, None)
        if lease is None:
            return 0
        self._entries -= len(lease.chunks)
        counts, lost = self._counts, 0
        for chunk in lease.chunks:
            count = counts.pop(chunk, 0)
            if count > 1:
                counts[chunk] = count - 1
            elif count:
                self.leased_bytes -= chunk.size_bytes
                chunk.leases -= 1
                if chunk.transient or not (chunk.children and chunk.linked):
                    self._tier.settle(chunk)
            else:
                lost += 1
        return len(lease.chunks) - lost

    def expire(self) -> int:
        """End the leases whose time is up, and count them."""
        now, before = self._clock(), len(self._leases)
        while self._deadlines and self._deadlines[0][0] <= now:
            lease_id = heapq.heappop(self._deadlines)[2]
            if lease_id in self._leases and self._leases[lease_id].expires_at <= now:
                self.release(lease_id)
        return before - len(self._leases)

    def _keep(self, chunks: Sequence[Chunk], kept: set[Chunk]) -> int:
        counts, room = self._counts, self.cap_bytes - self.leased_bytes
        granted = len(chunks)
        for position, chunk in enumerate(chunks):
            if chunk not in counts:
                if chunk.size_bytes > room or chunk.state not in _LEASABLE:
                    granted = position
                    break
                room -= chunk.size_bytes
                chunk.leases += 1
                counts[chunk] = 1
            elif chunk not in kept:
                counts[chunk] += 1
            kept.add(chunk)
        self.leased_bytes = self.cap_bytes - room
        return granted

    def _forget(self, chunk: Chunk) -> None:
        if self._counts.pop(chunk, 0):
            self.leased_bytes -= chunk.size_bytes
            chunk.leases -= 1
