"""Engines on a GPU, through the public API, beside a real node."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import kvmesh
from kvmesh.transformers import CachedModel
from kvmesh_api.v1.model_pb2 import GPU
from support.gpu_pages import DELAY_CYCLES, GpuPages
from support.nodes import at_rest, status, tier
from support.pages import prompt
from support.waiting import until

GIB = 1 << 30
TESTS = Path(__file__).parents[1]


@contextmanager
def engine_process(node, code):
    """Runs `code`, which has `pages` and `client`, and enters once that has printed a line."""
    start = f"""
import sys; sys.path.insert(0, {str(TESTS)!r})
import itertools, signal, kvmesh
from support.gpu_pages import GpuPages
client = kvmesh.connect({str(node.socket)!r}, timeout=60)
pages = GpuPages(client, tokens=8192)
"""
    with subprocess.Popen([sys.executable, "-c", start + code], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("on_default_stream", [True, False])
def test_copies_wait_for_a_delayed_compute_stream(client, on_default_stream):
    pages, tokens = GpuPages(client), prompt(1024)
    pages.fill(pages.sources, 1)  # loads the kernel, which would otherwise wait out the delay
    torch.cuda.synchronize()
    with torch.cuda.stream(None if on_default_stream else torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        pages.fill(pages.sources, 5)
        stored = pages.cache.store(tokens, pages.sources)
        assert not torch.cuda.current_stream().query(), "the call waited for the stream"
        assert stored.result() == 1024

        # The blocks' last user is still to write them.
        torch.cuda._sleep(DELAY_CYCLES)
        pages.fill(pages.targets, 9)
        with pages.cache.lookup(tokens) as hit:
            assert pages.cache.retrieve(hit, pages.targets).result() == 1024
    torch.cuda.synchronize()
    assert pages.holds(pages.targets, 5)


STORE_FOR_EVER = """
pages.fill(pages.sources, 255)
for number in itertools.count():
    pages.cache.store([number] * 8192, pages.sources).result()
    if number == 3:
        print(flush=True)
"""


def test_an_engine_killed_in_mid_copy_writes_nothing_into_reused_bytes(cluster):
    # The arena holds one prompt, so the survivor's must take the bytes that the killed engine was writing.
    node = cluster.node("--policy", "lru", host_memory="132MiB")
    with kvmesh.connect(node.socket) as client, node.admin() as admin:
        pages = GpuPages(client, tokens=8192)
        for value in (1, 2, 3):
            with engine_process(node, STORE_FOR_EVER) as victim:
                until(lambda: tier(node).writing_bytes, step_s=0)
                victim.kill()
                tokens = prompt(8192)
                admin.clear()
                until(lambda tokens=tokens, value=value: pages.store(tokens, value) == 8192, step_s=0)
            pages.load(tokens, value)
    at_rest(node)


STORE_AND_REUSE = """
pages.store([1] * 8192, 7)
for _ in range(2):
    pages.load([1] * 8192, 7)
print(flush=True)
signal.pause()
"""


def test_the_gpu_tier_fills_on_reuse_and_outlives_its_engine(cluster):
    node = cluster.node("--gpu-memory", "256MiB", host_memory="512MiB")
    with engine_process(node, STORE_AND_REUSE):
        until(lambda: tier(node, GPU).chunks == 32)
    until(lambda: not status(node).clients)
    with kvmesh.connect(node.socket) as client:
        assert GpuPages(client, tokens=8192).load([1] * 8192, 7)["gpu"] == 8192


def test_a_killed_node_gives_back_its_gpu_memory_and_the_engine_carries_on(cluster):
    node = cluster.node("--gpu-memory", "2GiB")
    with kvmesh.connect(node.socket) as client:
        pages, tokens = GpuPages(client), prompt(1024)
        pages.store(tokens, 3)
        with node.admin() as admin:
            admin.prefetch("gpu", tokens, target="gpu")
        until(lambda: pages.load(tokens, 3).get("gpu") == 1024)
        free_bytes, _ = torch.cuda.mem_get_info()
        node.kill()
        # This process has the arena mapped and is idle, and must let go by itself.
        until(lambda: torch.cuda.mem_get_info()[0] >= free_bytes + 2 * GIB)
        assert pages.cache.lookup(tokens).tokens == 0
        node.start()
        until(lambda: pages.store(tokens, 4) == 1024)
        pages.load(tokens, 4)


def test_transformers_reuses_a_prefix_on_the_gpu(client):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)).to("cuda").eval()
    tokens = torch.randint(3, 256, (1, 600), device="cuda")
    expected = model.generate(tokens, max_new_tokens=8, do_sample=False)
    with CachedModel(model, client) as cached:
        for reused_tokens in (0, 512):
            assert torch.equal(cached.generate(tokens, max_new_tokens=8, do_sample=False), expected)
            assert cached.last.reused_tokens == reused_tokens
