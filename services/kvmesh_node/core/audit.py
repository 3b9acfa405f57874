"""A tier's invariants, recomputed from its chunks."""

from collections import Counter
from typing import TYPE_CHECKING

from kvmesh_node.core.chunk import PAGE_BYTES, Chunk, State, padded
from kvmesh_node.core.eviction import parent_key

if TYPE_CHECKING:
    from kvmesh_node.core.tier import MemoryTier


def audit(tier: "MemoryTier") -> None:
    chunks = {*tier.chunks.values(), *tier.held}
    _check_states(tier, chunks)
    _check_space(tier, chunks)
    _check_order(tier, chunks)


def _check_states(tier: "MemoryTier", chunks: set[Chunk]) -> None:
    assert tier.holds == sum(chunk.holds for chunk in chunks)
    for chunk in chunks:
        assert (chunk.state is State.CACHED) == (tier.chunks.get(chunk.key) is chunk), chunk
        assert bool(chunk.holds) == (chunk in tier.held) and chunk.state is not State.FREE, chunk
        assert chunk.holds or chunk.leases or not chunk.transient, chunk
        assert chunk.state in (State.WRITING, State.CACHED) or not (chunk.leases or chunk.linked), chunk


def _check_space(tier: "MemoryTier", chunks: set[Chunk]) -> None:
    """Chunks and holes tile the ready part of the arena, and none crosses a segment."""
    usage = tier.usage()
    assert sum(usage) == tier.capacity_bytes, usage
    assert usage.cached == sum(padded(chunk.size_bytes) for chunk in tier.chunks.values())
    tenants: Counter[bytes] = Counter()
    for chunk in chunks:
        assert sum(length for _, length in chunk.extents) == chunk.size_bytes, chunk
        assert not any(length % PAGE_BYTES for _, length in chunk.extents[:-1]), chunk
        tenants[chunk.tenant] += padded(chunk.size_bytes)
    end = 0
    for offset, length in sorted([*tier.allocator.holes(), *(one for chunk in chunks for one in chunk.extents)]):
        assert offset == end, f"a gap or an overlap at {offset}"
        end += padded(length)
        assert offset // tier.segment_bytes == (end - 1) // tier.segment_bytes, f"{offset} crosses a segment"
    assert end == tier.ready_bytes - tier.ready_bytes % PAGE_BYTES
    if quotas := tier.quotas:
        assert all(used == quotas.used_bytes(tenant) <= quotas.quota_bytes for tenant, used in tenants.items())


def _check_order(tier: "MemoryTier", chunks: set[Chunk]) -> None:
    """Children are counted, and every chunk that may be evicted will have its turn."""
    children = Counter(parent_key(chunk) for chunk in chunks if chunk.linked)
    for chunk in tier.chunks.values():
        assert chunk.children == children.pop(chunk.key, 0), chunk
        if not (chunk.children or chunk.holds or chunk.leases):
            assert chunk in chunk.queue.chunks, chunk
            assert not tier.quotas or chunk in tier.quotas.queue(chunk.tenant).chunks, chunk
    assert dict(children) == tier.eviction.orphans
