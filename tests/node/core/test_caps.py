import random

import pytest

from kvmesh_node.core import leases as leases_module
from kvmesh_node.core import unlimited
from kvmesh_node.core.budget import HoldBudget
from kvmesh_node.core.chunk import PAGE_BYTES
from kvmesh_node.core.leases import Leases
from support.tiers import Clock, cached, grown_tier, prompt, store


def test_leases_are_capped_in_bytes_and_in_number(monkeypatch):
    monkeypatch.setattr(leases_module, "MAX_LEASES", 3)
    tier, keys = grown_tier(10), prompt("a", 10)
    store(tier, keys)
    leases = Leases(tier, Clock(), 6 * PAGE_BYTES)
    assert [leases.grant(name, cached(tier, keys), 10) for name in range(4)] == [6, 6, 6, 0]
    assert (len(leases), leases.leased_bytes) == (3, 6 * PAGE_BYTES)
    assert (leases.release(0), leases.release(0)) == (6, 0)


def test_holds_are_capped_for_each_owner_and_in_total():
    budget = HoldBudget(owner_bytes=10, total_bytes=30)
    assert [budget.take("a", 4) for _ in range(3)] == [True, True, False]
    assert [budget.take("b", 20) for _ in range(2)] == [True, False]
    assert not budget.take("c", 4)
    budget.give_back("b", 20)
    assert budget.take("c", 4)


def test_the_unlimited_hit_rate_is_close_on_a_small_sample(monkeypatch):
    monkeypatch.setattr(unlimited, "MAX_SAMPLES", 4096)
    rng, estimate, seen, asked = random.Random(0), unlimited.UnlimitedCache(), set(), 0
    for _ in range(5000):
        keys = prompt(rng.randrange(3000), 12, prompt("system", 4))
        estimate.looked_up(keys, 0)
        estimate.stored(keys)
        seen.update(keys)
        asked += len(keys)
    assert estimate.hit_rate == pytest.approx(1 - len(seen) / asked, abs=0.04)


def test_what_hit_on_a_peer_would_hit_in_an_unlimited_cache():
    estimate, keys = unlimited.UnlimitedCache(), prompt("remote", 10)
    estimate.looked_up(keys, 5)
    estimate.looked_up(keys, 0)
    assert estimate.hit_rate == 0.5
