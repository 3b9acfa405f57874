"""Models with sliding windows and recurrent states beside full attention."""

import numpy as np
import pytest

import kvmesh
from support.pages import Pages, prompt

GROUPS = [
    kvmesh.Group("full", ["l.0"]),
    kvmesh.Group("window", ["l.1"], block_tokens=32, window_tokens=100),
    kvmesh.Group("state", ["l.2"], block_tokens=64, state=True),
]


class Engine:
    def __init__(self, client, seed):
        rng = np.random.default_rng(seed)
        shapes = {"l.0": (64, 16, 8), "l.1": (32, 32, 8), "l.2": (16, 300)}
        self.kv = {name: rng.integers(0, 256, shape, np.uint8) for name, shape in shapes.items()}
        self.cache = client.register(
            self.kv, model="hybrid", weights="w", block_tokens=16, chunk_tokens=64, groups=GROUPS
        )


def tables(tokens, window_from=0, states=()):
    return {
        "full": list(range(-(-tokens // 16))),
        "window": [i if 32 * i >= window_from else None for i in range(-(-tokens // 32))],
        "state": [i if min(64 * (i + 1), tokens) in states else None for i in range(-(-tokens // 64))],
    }


def test_a_hit_ends_where_every_group_can_serve(client):
    cache, tokens = Engine(client, 1).cache, prompt(512)
    assert cache.store(tokens, tables(512, window_from=192, states=[128, 256, 320, 448])).result() == 448
    with cache.lookup(tokens) as hit:
        assert (hit.tokens, hit.lengths) == (448, [320, 448])
        with pytest.raises(kvmesh.InvalidRequest, match=r"one of hit\.lengths"):
            cache.retrieve(hit, tables(384), limit_tokens=384)
    assert cache.lookup(tokens[:300]).tokens == 0


def test_only_what_each_group_needs_is_loaded(client):
    source, target, untouched, tokens = Engine(client, 1), Engine(client, 2), Engine(client, 2), prompt(320)
    source.cache.store(tokens, tables(320, states=[256, 320])).result()
    with target.cache.lookup(tokens) as hit:
        assert target.cache.retrieve(hit, tables(320, window_from=224, states=[320])).result() == 320
    for name, loaded in {"l.0": slice(20), "l.1": slice(7, 10), "l.2": slice(4, 5)}.items():
        untouched.kv[name][loaded] = source.kv[name][loaded]
        assert np.array_equal(target.kv[name], untouched.kv[name])


def test_half_a_hybrid_model_loads_as_nothing(client, node):
    cache, tokens = Engine(client, 1).cache, prompt(256)
    cache.store(tokens, tables(256, states=[256])).result()
    with cache.lookup(tokens) as hit, node.admin() as admin:
        admin.clear(model="hybrid")
        assert cache.store(tokens, {"full": range(16), "window": range(8)}).result() == 256
        assert cache.retrieve(hit, tables(256, states=[256])).result() == 0
    assert cache.lookup(tokens).tokens == 0


def test_a_hand_off_carries_a_state_from_between_chunks(client):
    source, target, tokens = Engine(client, 1), Engine(client, 2), prompt(300)
    ids = tables(300, window_from=192, states=[300])
    assert target.cache.pull(source.cache.publish(tokens, ids).result(), tokens, ids).result() == 300
    for name, loaded in {"l.0": slice(19), "l.1": slice(6, 10), "l.2": slice(4, 5)}.items():
        assert np.array_equal(target.kv[name][loaded], source.kv[name][loaded])


def test_a_hand_off_that_lacks_a_block_of_its_window_fails(client):
    cache = Pages().register(client, groups=[kvmesh.Group("window", [0, 1], window_tokens=100)])
    for absent, published in (5, True), (6, False):
        ids = [None if block == absent else block for block in range(13)]
        assert bool(ticket := cache.publish(tokens := prompt(200), ids).result()) == published
        assert not ticket or cache.pull(ticket, tokens, ids).result() == 200


def test_a_hit_of_windows_alone_names_the_tier_that_it_comes_from(client):
    cache = Pages().register(client, groups=[kvmesh.Group("window", [0, 1], window_tokens=100)])
    cache.store(tokens := prompt(1024), range(64)).result()
    with cache.lookup(tokens) as hit:
        assert hit.sources == {"gpu": 0, "host": 1024, "disk": 0, "peer": 0}


def test_a_pipeline_stage_may_have_none_of_a_group(client):
    tokens, caches = prompt(256), []
    for rank, names in enumerate((["l.0"], ["l.1"])):
        groups = [kvmesh.Group("a", names if rank else ()), kvmesh.Group("b", () if rank else names)]
        options = {"model": "stages", "weights": "w", "block_tokens": 16, "layout": "pp", "groups": groups}
        caches.append(client.register({names[0]: np.ones((16, 16, rank + 1))}, shard=(rank, 2), **options))
        assert caches[-1].store(tokens, {"a": range(16), "b": range(16)}).result() == 256
    with caches[0].lookup(tokens) as hit:
        assert caches[1].retrieve(hit, {"a": range(16), "b": range(16)}).result() == 256
