"""Prefetch, pin, clear and delete on one node."""

import pytest

import kvmesh
from kvmesh_api.v1.admin_pb2 import PrefetchStatusResponse
from kvmesh_api.v1.model_pb2 import DISK
from support.nodes import at_rest, status, tier
from support.pages import Pages, prompt
from support.waiting import until


def completed(admin, job):
    done = until(lambda: (now := admin.prefetch_status(job.job_id)).state == PrefetchStatusResponse.COMPLETED and now)
    return done.found_keys, done.total_keys


def test_a_prefetch_loads_every_rank_from_disk_and_leaves_them_unlocked(sides):
    side, pages, tokens = sides[2], Pages(), prompt(1024)
    for rank in range(2):
        pages.store(pages.register(side.client, model="ranks", shard=(rank, 2)), tokens[:768], "acme")
    until(lambda: tier(side.node, DISK).chunks == 6)
    assert side.admin.clear(tiers=["host"]).chunks == 6
    assert completed(side.admin, side.admin.prefetch("ranks", tokens)) == (0, 8)
    job = side.admin.prefetch("ranks", tokens, salt="acme", world_size=2, source="disk")
    assert (job.chunks, completed(side.admin, job), completed(side.admin, job)) == (4, (6, 8), (6, 8))
    at_rest(side.node, timeout_s=4)
    assert tier(side.node).chunks == 6


def test_a_prefetch_fetches_shards_that_this_node_has_never_seen(sides):
    (a, b, _), tokens = sides, prompt(512)
    for rank in range(2):
        pages = Pages(layers=rank + 1)
        pages.store(pages.register(a.client, model="stages", shard=(rank, 2), layout="pp"), tokens)
    Pages(layers=1).register(b.client, model="stages", shard=(0, 2), layout="pp")
    until(lambda: completed(b.admin, b.admin.prefetch("stages", tokens)) == (4, 4))
    assert tier(b.node).cached_bytes == 6 * 32768


def test_each_bad_prefetch_has_its_own_status(sides):
    admin = sides[0].admin
    Pages().register(sides[0].client, model="known")
    nothing = admin.prefetch("known", prompt(255))
    assert (nothing.job_id, nothing.chunks) == ("", 0)
    with pytest.raises(kvmesh.NotFound, match="no prefetch job"):
        admin.prefetch_status("nope")
    with pytest.raises(kvmesh.Unavailable, match=r"Known models: .*'known' \(world size 1\)"):
        admin.prefetch("unknown", prompt(256))
    with pytest.raises(kvmesh.Unavailable, match="with world size 4"):
        admin.prefetch("known", prompt(256), world_size=4)
    for direction in {"source": "gpu"}, {"target": "disk"}, {"source": "disk"}, {"target": "gpu"}:
        with pytest.raises(kvmesh.InvalidRequest, match="prefetch"):
            admin.prefetch("known", prompt(256), **direction)


def test_a_pin_outlasts_churn_until_it_is_lifted_or_expires(sides):
    side, pages, tokens = sides[0], Pages(1100), prompt(1024)
    pages.store(cache := pages.register(side.client, model="pins"), tokens)
    assert side.admin.pin("pins", tokens).chunks == side.admin.pin("pins", tokens).chunks == 4
    assert all(pages.store(cache, prompt(8192)) for _ in range(20))
    pages.store(cache, long := prompt(64 * 256))
    with pytest.raises(kvmesh.InvalidRequest, match="pin more than 4"):
        side.admin.pin("pins", long)
    assert (pages.load(cache, tokens), status(side.node).pinned_bytes) == (1024, 4 * 65536)
    assert [side.admin.unpin("pins", tokens).chunks for _ in range(2)] == [4, 0]
    assert side.admin.pin("pins", tokens, ttl=0.5).chunks == 4
    until(lambda: not status(side.node).pinned_bytes)


def test_delete_and_clear_remove_what_they_name_from_every_tier_and_nothing_else(sides):
    side, pages, shared = sides[2], Pages(), prompt(256)
    one, two = pages.register(side.client, model="one"), pages.register(side.client, model="two")
    entries = {
        "first": (one, shared + prompt(256), ""),
        "second": (one, shared + prompt(512), ""),
        "other prompt": (one, prompt(256), ""),
        "other salt": (one, shared, "acme"),
        "other model": (two, shared, ""),
        "other model and salt": (two, shared, "acme"),
    }
    for entry in entries.values():
        pages.store(*entry)
    until(lambda: tier(side.node, DISK).chunks == 8)

    def left():
        return {name for name, entry in entries.items() if pages.load(*entry)}

    assert side.admin.delete("one", shared).chunks == 4
    assert left() == {"other prompt", "other salt", "other model", "other model and salt"}
    assert side.admin.delete(salt="acme").chunks == 2
    assert left() == {"other prompt", "other model"}
    assert side.admin.clear(model="two", tiers=["host"]).chunks == 1
    assert left() == {"other prompt", "other model"}
    assert side.admin.delete("two").chunks == 1
    assert left() == {"other prompt"}
    with pytest.raises(kvmesh.InvalidRequest, match="say what to delete"):
        side.admin.delete()
    assert (side.admin.clear(model="nobody").chunks, side.admin.clear().chunks, left()) == (0, 1, set())
