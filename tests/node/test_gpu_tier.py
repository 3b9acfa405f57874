"""The GPU tier's bookkeeping, in a real node whose "GPU" is an ordinary memfd that CPU engines can map."""

import sys

import pytest

import kvmesh
from kvmesh_api.v1.model_pb2 import GPU
from kvmesh_cli.local import LocalCluster
from kvmesh_serving.server import READY
from support.nodes import at_rest, tier
from support.pages import Pages, prompt
from support.waiting import until

NODE = """
from kvmesh_cli.__main__ import main
from kvmesh_node.tiers import tiers
from kvmesh_ops.arena import Arena

class Memfd:
    device = "cpu"

    def __init__(self, size_bytes):
        self.arena = Arena.create(size_bytes)
        self.fd, self.size_bytes = self.arena.fd, size_bytes

    def fill(self, host, source_extents, target_extents):
        data = b"".join(host.views(source_extents))
        for view in self.arena.views(target_extents):
            view[:], data = data[: len(view)], data[len(view) :]

tiers.gpu_arenas = lambda size_bytes: [Memfd(size_bytes)]
main()
"""


@pytest.fixture(scope="module")
def node():
    with LocalCluster() as cluster:
        socket = cluster.directory / "node.sock"
        flags = ["--socket", socket, "--host-memory", "4MiB", "--gpu-memory", "1MiB"]
        process = cluster.run("node", [sys.executable, "-c", NODE, "node", *flags], READY)
        process.socket = socket
        yield process


@pytest.fixture
def admin(node):
    with node.admin() as connected:
        connected.clear()
        yield connected


def on_gpu(cache, tokens):
    with cache.lookup(tokens) as hit:
        return hit.sources["gpu"]


def test_it_fills_on_reuse_and_outlives_the_engine(node, admin):
    pages, tokens = Pages(), prompt(1024)
    with kvmesh.connect(node.socket) as client:
        pages.store(cache := pages.register(client), tokens)
        assert on_gpu(cache, tokens) == 0
        pages.load(cache, tokens[:512])
        until(lambda: on_gpu(cache, tokens) == 512)
    with kvmesh.connect(node.socket) as client:
        assert pages.load(cache := pages.register(client), tokens) == 1024  # Half from each tier.
        until(lambda: on_gpu(cache, tokens) == 1024)
        assert admin.clear(tiers=["gpu"]).chunks == 4
        assert (on_gpu(cache, tokens), pages.load(cache, tokens)) == (0, 1024)


def test_a_prefetch_fills_it_and_a_chunk_leaves_it_with_its_backing_copy(node, admin, client):
    pages, tokens = Pages(), prompt(1024)
    pages.store(cache := pages.register(client), tokens)
    job = admin.prefetch("model", tokens, target="gpu")
    until(lambda: admin.prefetch_status(job.job_id).found_keys == 4)
    assert on_gpu(cache, tokens) == 1024
    admin.delete("model", tokens)
    assert tier(node, GPU).free_bytes == 1 << 20


def test_churn_through_both_tiers_loads_right_bytes_and_leaks_nothing(node, admin, client):
    pages, prompts = Pages(), [prompt(768) for _ in range(40)]
    cache = pages.register(client)
    for step, tokens in enumerate(prompts):
        pages.store(cache, tokens)
        assert sum(pages.load(cache, earlier) for earlier in (tokens, prompts[step // 2], prompts[0])) >= 768
    at_rest(node)
    gpu = tier(node, GPU)
    assert gpu.cached_bytes and gpu.cached_bytes + gpu.free_bytes == 1 << 20
