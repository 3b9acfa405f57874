"""Which chunks may be evicted, and in what order.

A chained chunk counts as its parent's child from the moment it is reserved, and only a chunk with no children is
evicted. So a prompt shrinks from its tail, whatever the policy thinks of its parts.
"""

from collections.abc import Mapping, Sequence

from kvmesh_node.core.chunk import Chunk, State, padded
from kvmesh_node.core.policy import Policy
from kvmesh_node.core.quotas import Quotas

_MAX_LOOP_SEARCH = 1 << 14


class Eviction:
    def __init__(self, cached: Mapping[bytes, Chunk], policy: Policy, quotas: Quotas | None) -> None:
        self.policy = policy
        self.orphans: dict[bytes, int] = {}
        """How many children each key has that is not cached itself."""
        self._cached = cached
        self._unwritten: dict[bytes, int] = {}  # How many of each key's children are not cached yet.
        self._quotas = quotas

    def looked_up(self, keys: Sequence[bytes]) -> None:
        self.policy.looked_up(keys)
        self._use_quota(keys)

    def storing(self, keys: Sequence[bytes]) -> None:
        self.policy.storing(keys)
        self._use_quota(keys)

    def add(self, chunk: Chunk) -> None:
        """The chunk has become cached."""
        chunk.children = self.orphans.pop(chunk.key, 0)
        if chunk.linked:
            _count_down(self._unwritten, parent_key(chunk))
        self.policy.add(chunk)
        if self._quotas:
            self._quotas.use((chunk,))
        self.break_loop(chunk)

    def discard(self, chunk: Chunk) -> None:
        """The chunk is no longer cached."""
        if chunk.children:
            self.orphans[chunk.key], chunk.children = chunk.children, 0
        self.policy.discard(chunk)
        if self._quotas:
            self._quotas.queue(chunk.tenant).discard(chunk)

    def restore(self, chunk: Chunk) -> None:
        """A cached chunk has lost a hold, a lease or a child."""
        if not (chunk.children or chunk.holds or chunk.leases):
            self.policy.restore(chunk)
            if self._quotas:
                self._quotas.queue(chunk.tenant).restore(chunk)

    def link(self, chunk: Chunk) -> None:
        """Keep the chunk's parent, now or whenever it is cached."""
        if not chunk.chained or chunk.linked:
            return
        chunk.linked = True
        key = parent_key(chunk)
        if chunk.state is State.WRITING:
            self._unwritten[key] = self._unwritten.get(key, 0) + 1
        if parent := self._cached.get(key):
            parent.children += 1
        else:
            self.orphans[key] = self.orphans.get(key, 0) + 1

    def unlink(self, chunk: Chunk) -> None:
        if not chunk.linked:
            return
        chunk.linked = False
        key = parent_key(chunk)
        if chunk.state is State.WRITING:
            _count_down(self._unwritten, key)
        if parent := self._cached.get(key):
            parent.children -= 1
            self.restore(parent)
        else:
            _count_down(self.orphans, key)

    def break_loop(self, chunk: Chunk) -> None:
        """Unlink a cached chunk that is its own ancestor, as hashes that repeat can make it. None could ever go."""
        if chunk.children <= self._unwritten.get(chunk.key, 0):
            return  # Only a chunk that fills a gap can close a loop, so an ordinary store searches nothing.
        ancestor: Chunk | None = chunk
        for _ in range(_MAX_LOOP_SEARCH):
            if not (ancestor and ancestor.linked):
                return
            if (ancestor := self._cached.get(parent_key(ancestor))) is chunk:
                break
        self.unlink(chunk)
        chunk.chained = False

    def victims(self, size_bytes: int, tenant: bytes = b"", tenant_bytes: int = 0) -> list[Chunk]:
        """Choose chunks that take `size_bytes`, `tenant_bytes` of them the tenant's, for the caller to evict at once.

        If there are not enough, it chooses none.
        """
        chosen: list[Chunk] = []
        while size_bytes > 0 or tenant_bytes > 0:
            chunk = (self._quotas.queue(tenant) if self._quotas and tenant_bytes > 0 else self.policy).victim()
            if chunk is None:
                self._put_back(chosen)
                return []
            chosen.append(chunk)
            chunk.holds = 1  # Hides it from the rest of this search.
            self.unlink(chunk)
            size_bytes -= padded(chunk.size_bytes)
            tenant_bytes -= padded(chunk.size_bytes)
        for chunk in chosen:
            chunk.holds = 0
        return chosen

    def _put_back(self, chosen: list[Chunk]) -> None:
        for chunk in chosen:
            self.link(chunk)
        for chunk in reversed(chosen):
            chunk.holds = 0
            self.restore(chunk)

    def _use_quota(self, keys: Sequence[bytes]) -> None:
        if self._quotas:
            self._quotas.use(filter(None, map(self._cached.get, keys)))


def parent_key(chunk: Chunk) -> bytes:
    return chunk.key[: -len(chunk.parent)] + chunk.parent


def _count_down(counts: dict[bytes, int], key: bytes) -> None:
    if (count := counts.pop(key)) > 1:
        counts[key] = count - 1
