"""Cross-node lookups, and links between nodes."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvmesh
from kvmesh_api.v1.model_pb2 import DISK, HOST, PEER
from support.nodes import at_rest, metric, status, tier
from support.pages import Pages, prompt
from support.waiting import until


def placed(controller, tokens, holders=1, model="model"):
    """Wait until the controller knows that this many nodes have the prompt's last chunk."""

    def count():
        try:
            return len({one.node for one in admin.locate(model, tokens).holdings if one.tiers[-1]})
        except kvmesh.Error:
            return 0

    with controller.admin() as admin:
        until(lambda: count() >= holders)


def received(side, holder):
    return sum(peer.received_bytes for peer in status(side.node).peers if peer.address == holder.node.address)


def test_a_prompt_stored_beside_one_node_loads_beside_another_over_ucx(trio, sides):
    (a, b, _), pages, tokens = sides, Pages(), prompt(2048)
    here, there = pages.register(a.client), pages.register(b.client)
    pages.store(there, tokens[:512])
    pages.store(here, tokens)
    placed(trio[0], tokens)
    before = received(b, a)
    with there.lookup(tokens) as hit:
        assert hit.sources == {"gpu": 0, "host": 512, "disk": 0, "peer": 1536}
        assert there.retrieve(hit, ids := pages.take(2048)).result() == pages.valid(tokens, ids) == 2048
    assert received(b, a) - before == 6 * 65536
    assert {peer.transport for peer in status(b.node).peers if peer.address == a.node.address} == {"ucx"}
    at_rest(a.node, b.node, timeout_s=4)


def test_a_client_that_leaves_with_a_hit_frees_the_holders_lease_too(trio, sides):
    (a, b, _), pages, tokens = sides, Pages(), prompt(512)
    pages.store(stored := pages.register(a.client), tokens)
    placed(trio[0], tokens)
    assert b.client.open(stored.spec).lookup(tokens).tokens == 512
    assert status(a.node).leases
    b.client.close()
    at_rest(a.node, b.node, timeout_s=4)  # sooner than it would expire


def test_ranks_beside_different_nodes_share_a_hit_and_fetch_only_their_own_shard(trio, sides):
    (a, b, c), ranks, tokens = sides, [Pages(seed=rank) for rank in range(2)], prompt(1024)
    for rank, pages in enumerate(ranks):
        pages.store(pages.register(a.client, shard=(rank, 2)), tokens)
    caches = [ranks[rank].register(side.client, shard=(rank, 2)) for rank, side in enumerate((b, c))]
    with until(lambda: (hit := caches[0].lookup(tokens)).tokens == 1024 and hit) as hit:
        for pages, cache in zip(ranks, caches, strict=True):
            assert cache.retrieve(pickle.loads(pickle.dumps(hit)), ids := pages.take(1024)).result() == 1024
            assert pages.valid(tokens, ids) == 1024
    assert (tier(b.node).chunks, tier(c.node).chunks) == (4, 4)


@pytest.mark.parametrize("stored_beside", [0, 1], ids=["a third node", "the lookup"])
def test_a_hit_loads_beside_another_node_whatever_the_controller_knows(trio, sides, stored_beside):
    pages, tokens = Pages(), prompt(1024)
    pages.store(stored := pages.register(sides[stored_beside].client), tokens)
    scheduler, rank = sides[1].client.open(stored.spec), pages.register(sides[2].client)
    with until(lambda: (hit := scheduler.lookup(tokens)).tokens == 1024 and hit) as hit:
        trio[0].freeze()
        try:
            loaded = rank.retrieve(pickle.loads(pickle.dumps(hit)), ids := pages.take(1024)).result()
        finally:
            trio[0].thaw()
    assert loaded == pages.valid(tokens, ids) == 1024


def test_a_hit_whose_holder_has_lost_it_loads_from_another(trio, sides):
    (a, b, c), pages, tokens = sides, Pages(), prompt(512)
    pages.store(stored := pages.register(a.client), tokens)
    with stored.lookup(tokens) as hit:
        assert hit.holders == (a.node.address,)
    pages.store(pages.register(b.client), tokens)
    placed(trio[0], tokens, holders=2)
    a.admin.clear()
    assert pages.register(c.client).retrieve(hit, ids := pages.take(512)).result() == pages.valid(tokens, ids) == 512


def test_a_prompt_larger_than_host_memory_streams_through_it(trio, sides, cluster):
    tiny, pages, tokens = (
        cluster.node(name="tiny", controllers=[trio[0]], host_memory="1MiB"),
        Pages(3200),
        prompt(100 * 256),
    )
    pages.store(pages.register(sides[0].client), tokens)
    with kvmesh.connect(tiny.socket) as client:
        cache = pages.register(client)
        until(lambda: cache.lookup(tokens).tokens == len(tokens))
        assert pages.load(cache, tokens) == len(tokens)


def test_concurrent_lookups_and_prefetches_share_one_load(trio, sides):
    (a, b, _), tokens, engines = sides, prompt(4096), [Pages() for _ in range(6)]
    engines[0].store(engines[0].register(a.client), tokens)
    caches, before = [pages.register(b.client) for pages in engines], received(b, a)
    placed(trio[0], tokens)
    with ThreadPoolExecutor(7) as pool:
        pool.submit(b.admin.prefetch, "model", tokens)
        assert set(pool.map(lambda pages, cache: pages.load(cache, tokens), engines, caches)) == {4096}
    assert received(b, a) - before == 16 * 65536


def test_holders_take_turns_and_memory_is_preferred_to_disk(trio, sides):
    (a, b, c), pages, tokens = sides, Pages(), prompt(512)
    for side in b, c:
        pages.store(pages.register(side.client), tokens)
    until(lambda: tier(c.node, DISK).chunks == 2)
    cache = pages.register(a.client)
    placed(trio[0], tokens, holders=2)

    def fetch():
        before = [received(a, holder) for holder in (b, c)]
        a.admin.clear()
        assert pages.load(cache, tokens) == 512
        return tuple(received(a, holder) > was for holder, was in zip((b, c), before, strict=True))

    until(lambda: fetch() == (True, False))
    until(lambda: fetch() == (False, True))
    c.admin.clear(tiers=["host"])
    assert [fetch() for _ in range(8)].count((True, False)) >= 6  # A holder that is slow to answer may be passed over.


def test_a_frozen_holder_is_avoided_and_used_again_once_it_wakes(trio, sides):
    (a, b, _), pages, tokens = sides, Pages(), prompt(512)
    pages.store(pages.register(a.client), tokens)
    cache = pages.register(b.client)
    placed(trio[0], tokens)
    a.node.freeze()
    try:
        assert pages.load(cache, tokens) == 0
        until(lambda: metric(b.node, "kvmesh_peers", health="failing"))
        assert metric(b.node, "kvmesh_misses_total", reason="peer_failed")
    finally:
        a.node.thaw()
    until(lambda: pages.load(cache, tokens) == 512)
    at_rest(a.node, b.node)


def test_a_probe_stored_on_one_node_is_verified_on_another(sides):
    a, b, _ = sides
    assert a.admin.store_probe(256, 1100, seed=7).tokens == 768
    found = until(lambda: (probe := b.admin.retrieve_probe(256, 1100, seed=7)).tokens == 768 and probe)
    assert (found.size_bytes, b.admin.retrieve_probe(256, 1100, seed=7).source) == (3 << 20, HOST)
    assert found.source == PEER
    assert b.admin.retrieve_probe(256, 1100, seed=8).tokens == 0
    with pytest.raises(kvmesh.InvalidRequest, match="whole chunk"):
        a.admin.store_probe(10, 300)


def test_links_give_a_result_for_each_peer(sides, cluster):
    (a, b, c), nobody = sides, cluster.free_address()
    results = a.admin.link([b.node.address, nobody, "no port", c.node.address], timeout=3).peers
    assert [bool(result.error) for result in results] == [False, True, True, False]
    assert {peer.address for peer in status(a.node).peers if peer.linked} == {b.node.address, c.node.address}

    good, bad = a.admin.check_link([b.node.address, nobody]).peers
    assert (good.error, good.size_bytes, good.transport, bool(bad.error)) == ("", 1 << 20, "ucx", True)
    assert (tier(a.node).chunks, tier(b.node).chunks) == (0, 0)

    assert not any(result.error for result in a.admin.unlink([b.node.address, c.node.address, nobody]).peers)
    assert not status(a.node).peers
    assert not a.admin.check_link([b.node.address]).peers[0].error


def test_unlink_waits_for_transfers_unless_forced(trio, sides):
    (a, b, _), pages, tokens = sides, Pages(), prompt(512)
    pages.store(holder := pages.register(a.client), tokens)
    placed(trio[0], tokens)
    hit = b.client.open(holder.spec).lookup(tokens)  # With no shard registered here, nothing is staged.
    cache = pages.register(b.client)
    a.node.freeze()
    try:
        retrieve = cache.retrieve(hit, pages.take(512))
        until(lambda: status(b.node).holds)
        assert "still running" in b.admin.unlink([a.node.address], timeout=0.5).peers[0].error
        assert not b.admin.unlink([a.node.address], force=True).peers[0].error
        assert retrieve.result() == 0
    finally:
        a.node.thaw()
    hit.release()
    at_rest(a.node, b.node)
