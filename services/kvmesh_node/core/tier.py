"""The bookkeeping of one arena: which keys are cached, where their bytes lie, and when those may be used again."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import TRANSFER_DEADLINE_S
from kvmesh_node.core.allocator import Allocator
from kvmesh_node.core.audit import audit
from kvmesh_node.core.chunk import PAGE_BYTES, Chunk, Extent, State, padded
from kvmesh_node.core.density import Density
from kvmesh_node.core.eviction import Eviction
from kvmesh_node.core.policy import Lru, Policy
from kvmesh_node.core.quotas import Quotas

POLICIES = ("density", "lru")

# Copies are fastest in few pieces, so we leave up to a 32nd of the arena in small holes before we use those too.
FEW_EXTENTS = 8
MAX_EXTENTS = 256
_SLACK_SHARE = 32

WRITING, CACHED, DOOMED, QUARANTINED, FREE = State


class Usage(NamedTuple):
    """Bytes in each state. They sum to the capacity."""

    free: int
    writing: int
    cached: int
    doomed: int
    quarantined: int


class MemoryTier:
    """`on_change(chunk, present)` is called when a key becomes, or stops being, cached."""

    def __init__(
        self,
        capacity_bytes: int,
        segment_bytes: int,
        policy: str,
        clock: Callable[[], float],
        tenant_quota_bytes: int = 0,
        on_change: Callable[[Chunk, bool], None] = lambda chunk, present: None,
    ) -> None:
        if policy not in POLICIES:
            raise InvalidRequest(f"the policy is {policy!r}; give {' or '.join(POLICIES)}")
        self.capacity_bytes = capacity_bytes
        self.segment_bytes = segment_bytes
        self.ready_bytes = 0
        self.holds = 0
        self.evictions = 0
        self.chunks: dict[bytes, Chunk] = {}
        """The cached chunks. Only the tier changes this."""
        self.held: dict[Chunk, float] = {}
        """Every chunk that has a hold, and since when."""
        self.on_lease_lost: list[Callable[[Chunk], None]] = []
        """Told of each leased chunk that is removed, or whose write fails."""
        self.allocator = Allocator(segment_bytes)
        self.quotas = Quotas(tenant_quota_bytes) if tenant_quota_bytes else None
        order: Policy = Lru(self.chunks) if policy == "lru" else Density(self.chunks, capacity_bytes, clock)
        self.eviction = Eviction(self.chunks, order, self.quotas)
        self.looked_up = self.eviction.looked_up
        """Tell the policy one namespace's keys of a whole prefix, in order, cached or not."""
        self.storing = self.eviction.storing
        """The same, before the reserves of a store."""
        self._clock = clock
        self._on_change = on_change
        self._cached_bytes = 0
        self._recent_holds: OrderedDict[Chunk, None] = OrderedDict()

    def grow(self) -> None:
        """The next segment may be used from now on."""
        length = min(self.segment_bytes, self.capacity_bytes - self.ready_bytes)
        if length >= PAGE_BYTES:
            self.allocator.free([(self.ready_bytes, length - length % PAGE_BYTES)])
        self.ready_bytes += length

    def usage(self) -> Usage:
        busy = dict.fromkeys(State, 0)
        for chunk in self.held:
            busy[chunk.state] += padded(chunk.size_bytes)
        unusable = self.capacity_bytes - self.ready_bytes + self.ready_bytes % PAGE_BYTES
        free = self.allocator.free_bytes + unusable
        return Usage(free, busy[WRITING], self._cached_bytes, busy[DOOMED], busy[QUARANTINED])

    def check(self) -> None:
        """Assert every invariant. It reads every chunk."""
        audit(self)

    def reserve(
        self,
        key: bytes,
        parent: bytes,
        tenant: bytes,
        size_bytes: int,
        *,
        chained: bool = True,
        streaming: bool = False,
        transient: bool = False,
        evict: bool = True,
    ) -> Chunk | None:
        """Find room for a chunk, and give the caller a hold on it. None if eviction could not make enough.

        `chained`: it is useless without its parent, which is therefore never evicted before it.
        `streaming`: a reader needs it now, at the cost of any chunk that has no hold and no lease.
        `transient`: it is removed as soon as it is cached with no hold and no lease.
        """
        if not 0 < padded(size_bytes) <= (self.quotas.quota_bytes if self.quotas else self.ready_bytes):
            return None
        chunk = Chunk(key, parent, tenant, size_bytes, chained, transient)
        self.eviction.link(chunk)
        extents = self._allocate(chunk, evict)
        if extents is None and evict:
            for _ in self._loosen(chunk, streaming):
                if extents := self._allocate(chunk, evict):
                    break
        if extents is None:
            self.eviction.unlink(chunk)
            return None
        chunk.extents = extents
        if self.quotas:
            self.quotas.charge(chunk)
        self.hold(chunk)
        return chunk

    def commit(self, chunk: Chunk) -> bool:
        """End a write, and drop the writer's hold. False if it was doomed, or another committed the key first."""
        if chunk.state is not WRITING or chunk.key in self.chunks:
            self.abort(chunk)
            return False
        chunk.state = CACHED
        self.chunks[chunk.key] = chunk
        self._cached_bytes += padded(chunk.size_bytes)
        self.eviction.add(chunk)
        self._on_change(chunk, True)
        self.release(chunk)
        return True

    def abort(self, chunk: Chunk) -> None:
        """Give up a write or end a quarantine, and drop the writer's hold."""
        assert chunk.holds and chunk.state is not CACHED, chunk
        self._retire(chunk, DOOMED)
        self.release(chunk)

    def quarantine(self, chunk: Chunk) -> None:
        """A failed write may still land. The writer's hold stays until `abort`."""
        assert chunk.holds and chunk.state is not CACHED, chunk
        self._retire(chunk, QUARANTINED)

    def hold(self, chunk: Chunk) -> None:
        if not chunk.holds:
            assert chunk.state is not FREE, chunk
            self.held[chunk] = self._clock()
            self._recent_holds[chunk] = None
        chunk.holds += 1
        self.holds += 1

    def release(self, chunk: Chunk) -> None:
        assert chunk.holds, chunk
        chunk.holds -= 1
        self.holds -= 1
        if chunk.holds:
            return
        del self.held[chunk]
        self._recent_holds.pop(chunk, None)
        if chunk.state is CACHED:
            self.settle(chunk)
        else:
            self._free(chunk)

    def settle(self, chunk: Chunk) -> None:
        """The chunk has lost a hold or a lease."""
        if chunk.state is not CACHED or chunk.holds or chunk.leases:
            return
        if chunk.transient:
            self.remove(chunk.key)
            return
        if chunk.chained and not chunk.linked:
            self.eviction.link(chunk)
            self.eviction.break_loop(chunk)
        self.eviction.restore(chunk)

    def remove(self, key: bytes) -> bool:
        """Forget a key, leased or not. Its bytes stay until their last release."""
        chunk = self.chunks.pop(key, None)
        if chunk is None:
            return False
        self._cached_bytes -= padded(chunk.size_bytes)
        self.eviction.discard(chunk)
        self._retire(chunk, DOOMED)
        if not chunk.holds:
            self._free(chunk)
        self._on_change(chunk, False)
        return True

    def doom_writes(self, matches: Callable[[Chunk], bool]) -> None:
        """Make the commits of these open reservations fail."""
        for chunk in [chunk for chunk in self.held if chunk.state is WRITING and matches(chunk)]:
            self._retire(chunk, DOOMED)

    def _allocate(self, chunk: Chunk, evict: bool) -> tuple[Extent, ...] | None:
        allocator, wanted = self.allocator, padded(chunk.size_bytes)
        short = wanted - allocator.free_bytes
        excess = self.quotas.used_bytes(chunk.tenant) + wanted - self.quotas.quota_bytes if self.quotas else 0
        if (short > 0 or excess > 0) and not (evict and self._evict(short, chunk.tenant, excess)):
            return None
        while not (extents := allocator.allocate(chunk.size_bytes, FEW_EXTENTS)):
            wasteful = allocator.free_bytes > self.ready_bytes // _SLACK_SHARE
            if wasteful and (extents := allocator.allocate(chunk.size_bytes, MAX_EXTENTS)):
                break
            if not (evict and self._evict(1)):
                return allocator.allocate(chunk.size_bytes, MAX_EXTENTS)
        return extents

    def _evict(self, size_bytes: int, tenant: bytes = b"", tenant_bytes: int = 0) -> bool:
        victims = self.eviction.victims(size_bytes, tenant, tenant_bytes)
        for chunk in victims:
            self.remove(chunk.key)
        self.evictions += len(victims)
        return bool(victims)

    def _loosen(self, wanted: Chunk, streaming: bool) -> Iterator[None]:
        """The last resorts, mildest first. Each lets some chunks lose their ancestors, until they are released."""
        # Otherwise one hold of a frozen client could keep a prompt as large as the tier, for ever.
        stuck_since = self._clock() - TRANSFER_DEADLINE_S
        while self._recent_holds and self.held[next(iter(self._recent_holds))] <= stuck_since:
            self.eviction.unlink(self._recent_holds.popitem(last=False)[0])
            yield
        if streaming:
            for chunk in (wanted, *self.held):
                self.eviction.unlink(chunk)
            yield
            for chunk in self.chunks.values():
                if chunk.leases:
                    self.eviction.unlink(chunk)
            yield

    def _retire(self, chunk: Chunk, state: State) -> None:
        self.eviction.unlink(chunk)
        chunk.state = state
        if chunk.leases:
            for tell in self.on_lease_lost:
                tell(chunk)

    def _free(self, chunk: Chunk) -> None:
        chunk.state = FREE
        self.allocator.free(chunk.extents)
        if self.quotas:
            self.quotas.refund(chunk)
