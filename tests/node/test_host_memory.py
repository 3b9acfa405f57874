import os
import random
import stat
import subprocess
import sys

import pytest

import kvmesh
from kvmesh_api import VERSION
from kvmesh_api.sockets import companion_of
from kvmesh_api.v1.model_pb2 import DISK
from kvmesh_serving.server import READY
from support.nodes import at_rest, metric, status, tier
from support.pages import Pages, prompt
from support.waiting import until


@pytest.fixture
def small(cluster):
    """A node with room for 64 of the usual test chunks, and a client of it."""
    node = cluster.node(host_memory="4MiB")
    with kvmesh.connect(node.socket) as client:
        yield node, client


def refusal(*flags):
    ended = subprocess.run(
        [sys.executable, "-m", "kvmesh_cli", "node", *flags], capture_output=True, text=True, timeout=60
    )
    assert ended.returncode and "Traceback" not in ended.stderr
    return ended.stderr


def test_a_full_cache_takes_the_newest_and_each_result_is_the_true_count(small):
    (node, client), pages = small, Pages(blocks=1700)
    cache = pages.register(client)
    for _ in range(6):
        tokens = prompt(22 * 256)
        assert pages.store(cache, tokens) == pages.load(cache, tokens) == 22 * 256
    tokens = prompt(100 * 256)
    assert pages.store(cache, tokens) == pages.load(cache, tokens) == 64 * 256
    assert status(node).dropped_stores == client.counters()["dropped_stores"] == 1
    at_rest(node)


def test_a_lease_keeps_its_chunks_and_cannot_take_the_whole_tier(small):
    (node, client), pages, kept = small, Pages(blocks=1100), prompt(1024)
    pages.store(cache := pages.register(client), kept)
    with cache.lookup(kept) as hit:
        pages.store(cache, hog := prompt(60 * 256))
        with cache.lookup(hog):
            assert all(pages.store(cache, prompt(4096)) == 4096 for _ in range(8))
        assert cache.retrieve(hit, ids := pages.take(1024)).result() == pages.valid(kept, ids) == 1024
    at_rest(node)


def test_three_models_churning_keep_the_arena_full_of_live_chunks(cluster):
    node, rng = cluster.node(host_memory="32MiB"), random.Random(1)
    with kvmesh.connect(node.socket) as client:
        engines = [(pages, pages.register(client)) for pages in (Pages(64, words=words) for words in (3, 17, 90))]
        recent = []
        for step in range(300):
            recent.append((*rng.choice(engines), prompt(256 * rng.randint(1, 4))))
            pages, cache, tokens = recent[-1]
            assert pages.store(cache, tokens) == len(tokens)
            pages, cache, tokens = rng.choice(recent[-30:])
            pages.load(cache, tokens)
            if step > 150 and not step % 15:
                assert sum(model.host_bytes for model in status(node).models) >= 0.9 * (32 << 20)


def test_aborts_repeats_and_double_releases_leave_nothing_leased(small):
    (node, client), pages, rng = small, Pages(), random.Random(2)
    cache, prompts = pages.register(client), [prompt(1024) for _ in range(30)]
    for _ in range(300):
        tokens = rng.choice(prompts)
        pages.store(cache, tokens) if rng.random() < 0.3 else None
        hit = cache.lookup(tokens)
        retrieve = cache.retrieve(hit, ids := pages.take(1024)) if rng.random() < 0.5 else None
        for _ in range(rng.randint(0, 2)):
            hit.release()
        assert not retrieve or retrieve.result() <= pages.valid(tokens, ids)
    assert status(node).leases
    at_rest(node)  # Those that nobody released expire.


def test_misses_are_counted_by_reason(small):
    (node, client), pages, tokens = small, Pages(), prompt(256)
    pages.store(pages.register(client), tokens)
    pages.store(pages.register(client, model="two", shard=(0, 2)), tokens)
    pages.register(client).lookup(prompt(256))
    pages.register(client, weights="other").lookup(tokens)
    pages.register(client, model="two", shard=(0, 2)).lookup(tokens)
    for reason in "not_cached", "other_namespace", "incomplete":
        assert metric(node, "kvmesh_misses_total", reason=reason) == 1


def test_a_large_arena_serves_before_it_is_allocated_and_a_store_waits_for_its_segments(cluster):
    node, pages, tokens = cluster.node(host_memory="3GiB"), Pages(512, words=640), prompt(8192)
    assert tier(node).ready_bytes < 3 << 30
    with kvmesh.connect(node.socket) as client:
        assert pages.store(pages.register(client), tokens) == 8192


def test_an_arena_past_the_memory_limit_is_refused(tmp_path_factory):
    assert "memory limit" in refusal("--host-memory", "100TiB", "--socket", tmp_path_factory.mktemp("s") / "n.sock")


def test_a_stale_socket_is_replaced_a_live_one_refused_and_a_file_left_alone(cluster):
    node = cluster.node()
    assert "already running" in refusal("--socket", node.socket)
    node.kill()
    node.start()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (node.socket, companion_of(node.socket))} == {0o600}
    assert status(node).name == node.name
    assert node.stop() == 0 and not node.socket.exists()
    node.socket.write_text("mine")
    assert "not a socket" in refusal("--socket", node.socket)
    assert node.socket.read_text() == "mine"


def test_a_group_can_be_let_in(cluster):
    node = cluster.node("--socket-group", os.getgid())
    assert {stat.S_IMODE(path.stat().st_mode) for path in (node.socket, companion_of(node.socket))} == {0o660}


def test_allocation_reports_give_each_engines_load(node, client):
    engine = kvmesh.Engine(url="http://localhost:1", total_blocks=100)
    cache = Pages().register(client, engine=engine.id)
    scheduler = client.open(cache.spec, engine=engine)

    def seen():
        (one,) = (one for one in status(node).engines if one.engine.id == engine.id)
        return one.engine.url, list(one.ranks), one.requests, one.tokens, one.used_blocks

    scheduler.report_allocation("a", [1, 2, 3], 40)
    scheduler.report_allocation("b", [1, 4], 20)
    scheduler.report_allocation("a", [5], 16)
    until(lambda: seen() == (engine.url, [0], 2, 76, 5))
    scheduler.report_finished("a")
    until(lambda: seen() == (engine.url, [0], 1, 20, 2))


def test_with_a_disk_a_prompt_larger_than_host_memory_is_stored_and_loaded_whole(cluster, tmp_path):
    node = cluster.node("--disk", tmp_path / "disk", "--disk-size", "256MiB", host_memory="2MiB")
    pages, tokens = Pages(3200), prompt(100 * 256)
    with kvmesh.connect(node.socket) as client:
        cache = pages.register(client)
        assert pages.store(cache, tokens) == len(tokens)
        until(lambda: tier(node, DISK).chunks == 100)
        assert pages.load(cache, tokens) == len(tokens)
    at_rest(node)


def test_a_node_runs_from_a_checkout_that_is_not_installed(cluster, tmp_path_factory):
    """As it does under `make test-gpu`."""
    code = "import importlib.metadata as m; m.Distribution.discover = lambda **_: iter(()); import runpy;"
    code += "runpy.run_module('kvmesh_cli', run_name='__main__')"
    socket = tmp_path_factory.mktemp("s") / "n.sock"
    command = [sys.executable, "-c", code, "node", "--socket", socket, "--host-memory", "1MiB"]
    cluster.run("bare", command, READY)
    with kvmesh.Admin(socket) as admin:
        assert admin.status().nodes[0].version == VERSION
