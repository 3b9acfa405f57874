"""Real models in float32. A fresh process beside another node loads the KV, and answers as the cold run did."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

from support import vllm_models
from support.nodes import metric
from support.vllm_processes import VllmOffline

pytestmark = pytest.mark.timeout(1200)

MODELS = {
    "smollm": (lambda _: vllm_models.smollm(), {}, 512),
    "gpt2 at tp 2": (lambda _: vllm_models.gpt2(), {"tensor_parallel_size": 2}, 512),
    "sliding window": (vllm_models.sliding_window, {"disable_hybrid_kv_cache_manager": False}, 512),
    "mamba": (
        vllm_models.mamba,
        {"enable_prefix_caching": True, "mamba_cache_mode": "align", "max_num_batched_tokens": 128},
        512,
    ),
}


def prompt(length, seed):
    return random.Random(seed).choices(range(100, 4000), k=length)


def assert_same(warm, cold):
    assert warm.tokens == cold.tokens
    assert warm.logprob == pytest.approx(cold.logprob, abs=1e-3)


@pytest.mark.parametrize(("model", "arguments", "expected"), MODELS.values(), ids=MODELS)
def test_a_fresh_process_beside_another_node_reuses_a_prefix_and_takes_a_hand_off(
    cluster, tmp_path, model, arguments, expected
):
    controller, folder = cluster.controller(), model(tmp_path / "model")
    ranks = range(arguments.get("tensor_parallel_size", 1))
    nodes = [[cluster.node(controllers=[controller]) for _ in ranks] for _ in range(2)]  # One for each rank.
    first, second = (VllmOffline(cluster, [node.socket for node in own], folder, **arguments) for own in nodes)

    cold = first.call("generate", prompt(600, 1))
    first.call("generate", prompt(20, 2))
    warm = second.call("generate", prompt(600, 1))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, expected)
    assert_same(warm, cold)
    assert all(metric(node, "kvmesh_moved_bytes_total", path="retrieve") for node in nodes[1])

    cold = first.call("generate", prompt(300, 3))
    params = {"do_remote_decode": True, "kvmesh_destination": nodes[1][0].address}
    response = first.call("generate", prompt(300, 3), 1, params)
    decoded = second.call("generate", prompt(300, 3), params=response.params)
    assert decoded.cached_tokens == 299
    assert_same(decoded, cold)


def test_pipeline_stages_load_what_they_saved(cluster):
    engine = VllmOffline(cluster, cluster.node().socket, vllm_models.gpt2(), pipeline_parallel_size=2)
    cold = engine.call("generate", prompt(300, 1))
    assert engine.call("reset_prefix_cache")
    warm = engine.call("generate", prompt(300, 1))
    assert warm.cached_tokens == 256
    assert_same(warm, cold)


def test_adapters_and_updated_weights_get_their_own_kv(cluster, tmp_path):
    engine = VllmOffline(cluster, cluster.node().socket, vllm_models.smollm(), enable_lora=True, max_lora_rank=8)

    def generate(lora=None):
        assert engine.call("reset_prefix_cache")
        return engine.call("generate", prompt(260, 1), 4, lora=lora)

    base = generate()
    adapted = generate(("a", 1, write_adapter(tmp_path / "a", seed=1)))
    other = generate(("a", 2, write_adapter(tmp_path / "b", seed=2)))
    copied = generate(("c", 3, write_adapter(tmp_path / "c", seed=1)))
    assert [run.cached_tokens for run in (base, adapted, other, copied)] == [0, 0, 0, 256]
    assert adapted.logprob != pytest.approx(base.logprob, abs=1e-3)
    assert_same(copied, adapted)

    engine.call("load_weight", "model.layers.0.input_layernorm.weight", 576, 0.5)
    updated = generate()
    assert updated.cached_tokens == 0
    assert updated.logprob != pytest.approx(base.logprob, abs=1e-3)
    generate()  # by its end, the KV is saved under the new weights' fingerprint
    again = generate()
    assert again.cached_tokens == 256
    assert_same(again, updated)


def write_adapter(folder, seed):
    folder.mkdir()
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    layer = "base_model.model.model.layers.0.self_attn.v_proj"
    weights = {f"{layer}.lora_A.weight": torch.randn(8, 576) / 10, f"{layer}.lora_B.weight": torch.randn(192, 8) / 10}
    save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)
