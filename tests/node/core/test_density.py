import pytest

from kvmesh_cli.replay.simulation import Node, replay
from kvmesh_cli.replay.trace import Request, keys_of
from kvmesh_node.core import density
from support import traffic
from support.tiers import Clock, cached, grown_tier, prompt, store


def requests_of(kind, count):
    return [Request(None, keys_of(ids)) for ids in traffic.generate(kind, count, seed=1)]


@pytest.mark.parametrize(
    ("kind", "capacity", "ratio"),
    [("chat", 300, 1.1), ("rag", 400, 1.15), ("agents_in_step", 800, 1.2), ("agents", 1500, 0.99)],
)
def test_it_beats_or_matches_lru(kind, capacity, ratio):
    requests = requests_of(kind, 2500)
    assert replay(requests, capacity).hit_rate >= ratio * replay(requests, capacity, policy="lru").hit_rate


def test_no_cached_chunk_lacks_its_prefix():
    node = Node(150, "density", Clock())
    for request in requests_of("mixed", 800):
        node.serve(request.keys)
        assert all(not one.parent or bytes(16) + one.parent in node.tier.chunks for one in node.tier.chunks.values())
    node.tier.check()


def test_asking_again_and_storing_in_steps_are_one_request():
    once, often, keys = grown_tier(64, "density"), grown_tier(64, "density"), prompt("request", 12)
    once.looked_up(keys[:10])
    store(once, keys)
    for _ in range(3):
        often.looked_up(keys[:10])
    for length in (4, 8, 10, 11, 12):
        store(often, keys[:length])
    assert len({chunk.queue.kind for tier in (once, often) for chunk in cached(tier, keys)}) == 1


def test_what_it_remembers_is_bounded():
    tier = grown_tier(32, "density")
    for number in range(3000):
        tier.looked_up(keys := prompt(number, 5))
        if number % 4 == 0:
            store(tier, keys)
    policy = tier.eviction.policy
    assert len(policy.ghosts) <= density.MIN_GHOSTS + 5 and len(policy.requests) <= density.MIN_GHOSTS // 4


def test_the_shards_of_a_new_prompt_do_not_evict_each_other():
    tier = grown_tier(64, "density")
    for number in range(300):
        tier.looked_up(popular := prompt(number % 7, 8))
        store(tier, popular)
        shards = [prompt((number, rank), 6) for rank in range(2)]
        for keys in shards:
            store(tier, keys)
        assert [len(cached(tier, keys)) for keys in shards] == [6, 6]
