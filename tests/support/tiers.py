"""A memory tier with no arena behind it, driven as a node drives one."""

import hashlib

from kvmesh_node.core.chunk import PAGE_BYTES
from kvmesh_node.core.tier import MemoryTier


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def grown_tier(pages, policy="lru", *, segment_pages=None, clock=None, **options):
    tier = MemoryTier(pages * PAGE_BYTES, (segment_pages or pages) * PAGE_BYTES, policy, clock or Clock(), **options)
    while tier.ready_bytes < tier.capacity_bytes:
        tier.grow()
    return tier


def prompt(name, chunks, after=()):
    """The keys of a prompt that adds `chunks` chunks to the keys `after`."""
    keys, sha = list(after), hashlib.sha256(b"".join(after[-1:]) + repr(name).encode())
    for _ in range(chunks):
        sha.update(b".")
        keys.append(bytes(16) + sha.digest()[:16])
    return keys


def reserve(tier, keys, position, size_bytes=PAGE_BYTES, tenant=b"", **options):
    return tier.reserve(keys[position], keys[position - 1][16:] if position else b"", tenant, size_bytes, **options)


def store(tier, keys, size_bytes=PAGE_BYTES, **options):
    """Returns how many leading chunks found room."""
    tier.storing(keys)
    for position, key in enumerate(keys):
        if key not in tier.chunks:
            if not (chunk := reserve(tier, keys, position, size_bytes, **options)):
                return position
            tier.commit(chunk)
    return len(keys)


def cached(tier, keys):
    return [tier.chunks[key] for key in keys if key in tier.chunks]
