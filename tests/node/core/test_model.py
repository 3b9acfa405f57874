"""Random operations on a tier, beside a model that knows only who has a claim on what (invariants 3 and 4)."""

import random
from collections import Counter

import pytest

from kvmesh_node.core.chunk import PAGE_BYTES, State, padded
from kvmesh_node.core.leases import Leases
from kvmesh_node.core.tier import POLICIES, MemoryTier
from support.tiers import Clock, prompt, reserve

PAGES = 96
SIZES = (100, PAGE_BYTES, 3 * PAGE_BYTES + 1, 20 * PAGE_BYTES)


class World:
    def __init__(self, seed, policy):
        self.rng, self.clock = random.Random(seed), Clock()
        self.quota_bytes = self.rng.choice([0, 0, 50 * PAGE_BYTES])
        self.tier = MemoryTier(
            PAGES * PAGE_BYTES + 17, 16 * PAGE_BYTES, policy, self.clock, self.quota_bytes, self.on_change
        )
        self.tables = [Leases(self.tier, self.clock, cap * PAGE_BYTES) for cap in (40, 20)]
        self.prompts = []
        for size in SIZES:
            for tenant in (b"a", b"b"):
                system, chained = prompt((size, tenant), 2), self.rng.random() < 0.8
                self.prompts += [(prompt(n, n + 1, system), size, tenant, chained) for n in range(4)]
        # An engine's own hashes may come in any order, and so make loops.
        looping = prompt("loop", 3)
        self.prompts += [(self.rng.choices(looping, k=4), 100, b"a", True) for _ in range(6)]
        self.memory = [None] * PAGES  # The chunk that last wrote each page.
        self.present, self.writes, self.reads, self.spoiled = {}, [], [], set()
        self.leases = {}  # (table, id): [deadline, chunks]
        self.evicted = []

    def on_change(self, chunk, present):
        assert (chunk.key in self.present) != present
        if present:
            self.present[chunk.key] = chunk
        else:
            self.evicted.append(self.present.pop(chunk.key))

    def leased(self, table=None):
        return {one for (kept_by, _), lease in self.leases.items() if table in (None, kept_by) for one in lease[1]}

    def pop(self, items):
        return items.pop(self.rng.randrange(len(items)))

    def do_reserve(self):
        keys, size, tenant, chained = self.rng.choice(self.prompts)
        missing = [at for at, key in enumerate(keys) if key not in self.present]
        position = missing[0] if missing and self.rng.random() < 0.8 else self.rng.randrange(len(keys))
        options = {"streaming": self.rng.random() < 0.3, "transient": self.rng.random() < 0.1}
        evict, claimed = self.rng.random() < 0.9, self.leased() | {*self.writes, *self.reads}
        self.evicted = []
        self.tier.storing(keys)
        chunk = reserve(self.tier, keys, position, size, tenant, chained=chained, evict=evict, **options)
        assert not claimed & set(self.evicted)
        assert (chunk and evict) or not self.evicted
        needed = {one.parent for one in self.present.values() if one.chained and one not in claimed}
        assert not needed & {one.key[16:] for one in self.evicted}
        if options["streaming"] and evict and not chunk and not self.quota_bytes:
            assert sum(padded(one.size_bytes) for one in claimed) + padded(size) > self.tier.ready_bytes
        if chunk:
            for page in pages_of(chunk):
                assert self.memory[page] not in claimed and page * PAGE_BYTES < self.tier.ready_bytes
                self.memory[page] = chunk
            self.writes.append(chunk)

    def do_commit(self):
        if self.writes:
            chunk = self.pop(self.writes)
            expected = chunk not in self.spoiled and chunk.key not in self.present
            assert self.tier.commit(chunk) == expected

    def do_fail(self):
        if self.writes and self.rng.random() < 0.5:
            self.tier.abort(self.pop(self.writes))
        elif self.writes:
            self.tier.quarantine(chunk := self.rng.choice(self.writes))
            self.spoiled.add(chunk)

    def do_hold(self):
        if choices := [*self.present.values(), *self.writes, *self.reads]:
            self.tier.hold(chunk := self.rng.choice(choices))
            self.reads.append(chunk)

    def do_release(self):
        if self.reads:
            self.tier.release(self.pop(self.reads))

    def do_remove(self):
        key = self.rng.choice(self.rng.choice(self.prompts)[0])
        expected = key in self.present
        assert self.tier.remove(key) == expected
        if self.rng.random() < 0.2:
            self.tier.doom_writes(lambda chunk: chunk.tenant == b"a")
            self.spoiled |= {chunk for chunk in self.writes if chunk.tenant == b"a"}

    def do_lookup(self):
        keys, table, name = self.rng.choice(self.prompts)[0], self.rng.choice(self.tables), self.rng.randrange(6)
        self.tier.looked_up(keys)
        chunks = [self.present[key] for key in keys if key in self.present] + self.writes[:1]
        ttl_s = self.rng.choice([1, 10])
        lease = self.leases.setdefault((table, name), [0, set()])
        lease[0] = self.clock.now + ttl_s
        lease[1].update(chunks[: table.grant(name, chunks, ttl_s)])

    def do_end_lease(self):
        table, name = self.rng.choice(self.tables), self.rng.randrange(6)
        assert table.release(name) == len(self.leases.pop((table, name), [0, ()])[1])

    def do_wait(self):
        self.clock.now += self.rng.expovariate(0.5)
        self.tier.grow()
        for table in self.tables:
            table.expire()
        self.leases = {at: lease for at, lease in self.leases.items() if lease[0] > self.clock.now}

    def check(self):
        self.tier.check()
        assert self.tier.chunks == self.present
        assert self.tier.holds == len(self.writes) + len(self.reads)
        live = {*self.present.values(), *(set(self.writes) - self.spoiled)}
        for lease in self.leases.values():
            lease[1] &= live
        for table in self.tables:
            assert table.leased_bytes == sum(one.size_bytes for one in self.leased(table)) <= table.cap_bytes
        used = Counter()
        for chunk in {*self.present.values(), *self.writes, *self.reads}:
            assert all(self.memory[page] is chunk for page in pages_of(chunk))
            used[chunk.state] += padded(chunk.size_bytes)
        states = (State.WRITING, State.CACHED, State.DOOMED, State.QUARANTINED)
        assert self.tier.usage() == (self.tier.capacity_bytes - used.total(), *(used[state] for state in states))


def pages_of(chunk):
    return [at // PAGE_BYTES for offset, length in chunk.extents for at in range(offset, offset + length, PAGE_BYTES)]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(8))
def test_claimed_bytes_are_never_reused_and_nothing_leaks(seed, policy):
    world = World(seed, policy)
    weights = dict(reserve=8, commit=8, fail=1, hold=2, release=3, remove=1, lookup=2, end_lease=2, wait=1)  # noqa: C408
    for name in world.rng.choices(list(weights), list(weights.values()), k=1200):
        getattr(world, f"do_{name}")()
        world.check()
    tier = world.tier
    assert tier.evictions > 20

    for chunk in world.writes:
        tier.abort(chunk)
    for chunk in world.reads:
        tier.release(chunk)
    world.clock.now += 10
    for table in world.tables:
        table.expire()
        assert (len(table), table.leased_bytes) == (0, 0)
    assert tier.holds == 0
    # Whatever is left can be evicted.
    assert bool(tier.eviction.victims(tier.usage().cached)) == bool(tier.chunks)
    for key in list(tier.chunks):
        tier.remove(key)
    tier.check()
    assert tier.usage().free == tier.capacity_bytes and len(tier.allocator.holes()) == PAGES // 16
