import random
from collections import OrderedDict

import pytest

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import TRANSFER_DEADLINE_S
from kvmesh_node.core.chunk import PAGE_BYTES
from kvmesh_node.core.leases import Leases
from kvmesh_node.core.tier import FEW_EXTENTS, MAX_EXTENTS, POLICIES, MemoryTier
from support.tiers import Clock, cached, grown_tier, prompt, reserve, store

each_policy = pytest.mark.parametrize("policy", POLICIES)


def test_lru_is_exact_and_takes_a_tail_before_its_head():
    rng, tier, expected = random.Random(0), grown_tier(40), OrderedDict()
    for _ in range(500):
        keys = prompt(rng.randrange(20), rng.randrange(8), prompt(rng.randrange(4), 3))
        store(tier, keys)
        for key in reversed(keys):
            expected[key] = expected.pop(key, None)
        while len(expected) > 40:
            expected.popitem(last=False)
        assert tier.chunks.keys() == expected.keys()


@each_policy
@pytest.mark.parametrize("sizes", [(768, 2304, 8192), (37, 1440, 4392), (3, 512, 8192)])
def test_three_chunk_sizes_churning_together_fill_the_arena(policy, sizes):
    rng, tier = random.Random(0), grown_tier(1 << 19, policy, segment_pages=1 << 16)
    fills, extents = [], []
    for _ in range(700):
        pages = rng.choice(sizes)
        keys = prompt((pages, rng.randrange(150)), rng.randint(1, 12))
        tier.looked_up(keys)
        assert store(tier, keys, pages * PAGE_BYTES - 100) == len(keys)
        if tier.evictions:
            fills.append(tier.usage().cached / tier.capacity_bytes)
            extents += [len(chunk.extents) for chunk in cached(tier, keys)]
    tier.check()
    assert min(fills) > 0.9
    assert max(extents) <= MAX_EXTENTS and sum(extents) / len(extents) < FEW_EXTENTS / 2


@each_policy
def test_the_newest_prompt_is_always_cached(policy):
    tier = grown_tier(28, policy)
    for number in range(30):
        assert store(tier, keys := prompt(number, 10)) == len(cached(tier, keys)) == 10


@each_policy
def test_a_prompt_larger_than_the_tier_keeps_its_head(policy):
    tier, keys = grown_tier(8, policy), prompt("long", 20)
    assert store(tier, keys) == 8
    assert list(tier.chunks) == keys[:8]


@each_policy
def test_a_reader_streams_a_prompt_larger_than_the_tier(policy):
    tier, keys, window = grown_tier(8, policy), prompt("long", 40), []
    for position in range(len(keys)):
        window.append(chunk := reserve(tier, keys, position, streaming=True))
        tier.hold(chunk)
        tier.commit(chunk)
        if len(window) == 4:
            tier.release(window.pop(0))
        tier.check()


@each_policy
def test_a_chunk_that_cannot_fit_evicts_nothing(policy):
    clock = Clock()
    tier = grown_tier(10, policy, clock=clock)
    store(tier, first := prompt("first", 3))
    store(tier, kept := prompt("kept", 4))
    store(tier, prompt("last", 3))
    Leases(tier, clock, 1 << 30).grant(1, cached(tier, kept), 10)
    assert store(tier, prompt("large", 1), 7 * PAGE_BYTES) == 0
    assert len(tier.chunks) == 10
    store(tier, prompt("small", 1))
    assert [chunk.key for chunk in cached(tier, first)] == first[:2]


@each_policy
def test_a_stuck_hold_does_not_keep_its_whole_prefix(policy):
    clock = Clock()
    tier = grown_tier(8, policy, clock=clock)
    store(tier, keys := prompt("stuck", 8))
    tier.hold(tier.chunks[keys[-1]])
    assert store(tier, prompt("other", 8)) == 0
    clock.now += TRANSFER_DEADLINE_S
    assert store(tier, prompt("other", 8)) == 7
    assert keys[-1] in tier.chunks


@each_policy
def test_a_window_loses_its_oldest_chunks_first(policy):
    tier, keys = grown_tier(4, policy), prompt("window", 10)
    assert store(tier, keys, chained=False) == 10
    assert list(tier.chunks) == keys[-4:]


@each_policy
def test_a_tenant_at_its_quota_evicts_only_its_own(policy):
    tier = grown_tier(20, policy, tenant_quota_bytes=10 * PAGE_BYTES)
    store(tier, quiet := prompt("quiet", 8), tenant=b"quiet")
    for number in range(30):
        assert store(tier, prompt(number, 6), tenant=b"greedy") == 6
    assert store(tier, prompt("huge", 15), tenant=b"greedy") == 10
    assert len(cached(tier, quiet)) == 8


def test_a_transient_chunk_goes_with_its_last_lease():
    clock = Clock()
    tier = grown_tier(4, clock=clock)
    leases, chunk = Leases(tier, clock, 1 << 20), reserve(tier, prompt("tail", 1), 0, transient=True)
    leases.grant("ticket", [chunk], 5)
    assert tier.commit(chunk) and tier.chunks
    clock.now = 4
    leases.renew("ticket", 5)
    clock.now = 8
    assert leases.expire() == 0
    clock.now = 9
    assert leases.expire() == 1 and not tier.chunks


def test_an_unknown_policy_is_refused():
    with pytest.raises(InvalidRequest, match="'fifo'; give density or lru"):
        MemoryTier(1 << 20, 1 << 20, "fifo", Clock())


@each_policy
@pytest.mark.parametrize("length", [1, 2, 7])
def test_hashes_that_form_a_loop_can_still_be_evicted(policy, length):
    tier, keys = grown_tier(8, policy), prompt("loop", length)
    for chunk in [reserve(tier, [keys[-1], *keys], position + 1) for position in range(length)]:
        tier.commit(chunk)
    tier.check()
    assert store(tier, prompt("other", 8)) == 8


@each_policy
def test_a_reader_streams_past_a_lease_on_the_middle_of_its_prompt(policy):
    clock = Clock()
    tier, keys = grown_tier(8, policy, clock=clock), prompt("long", 20)
    for position in range(8):
        tier.commit(reserve(tier, keys, position))
    Leases(tier, clock, 1 << 30).grant(1, cached(tier, keys[4:8]), 10)
    for position in range(8, 20):
        tier.commit(reserve(tier, keys, position, streaming=True))
    assert len(cached(tier, keys[4:8])) == 4
