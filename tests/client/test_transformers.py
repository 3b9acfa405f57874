import copy
import uuid

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, GPT2Config, LlamaConfig, MistralConfig

import kvmesh
from kvmesh.transformers import CachedModel

CHUNK = 8
SHAPE = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "eos_token_id": None,
}
PROMPT = torch.randint(3, 64, (1, 27), generator=torch.Generator().manual_seed(0))


def build(config=None):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config or LlamaConfig(**SHAPE)).eval()


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more only spin, on tensors this small
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def wrap(client):
    name, made = uuid.uuid4().hex, []

    def make(model):
        made.append(CachedModel(model, client, name=name, chunk_tokens=CHUNK))
        return made[-1]

    yield make
    for cached in made:
        cached.close()


def check(cached, *inputs, salt="", **arguments):
    """Generate with and without the cache, compare, and return the tokens reused."""
    arguments = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True, **arguments}
    torch.manual_seed(1)
    result = cached.generate(*inputs, salt=salt, **arguments)
    torch.manual_seed(1)
    expected = cached.model.generate(*inputs, **arguments)
    assert torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close(result.logits, expected.logits, atol=1e-3, rtol=1e-3)
    return cached.last.reused_tokens


@pytest.mark.parametrize(
    "config",
    [
        LlamaConfig(**SHAPE),
        LlamaConfig(**SHAPE | {"num_key_value_heads": 1}),
        GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=None, eos_token_id=None),
    ],
    ids=["grouped", "one head", "gpt2"],
)
def test_another_copy_of_the_model_reuses_all_but_the_last_token(wrap, config, tmp_path):
    model = build(config)
    model.save_pretrained(tmp_path / "one")
    model.save_pretrained(tmp_path / "two")
    first, second = (wrap(AutoModelForCausalLM.from_pretrained(tmp_path / name)) for name in ("one", "two"))
    assert check(first, PROMPT) == 0
    assert first.last.stored_tokens == 24
    assert [check(second, PROMPT[:, :length]) for length in (27, 25, 24, 9, 8, 1)] == [24, 24, 16, 8, 0, 0]
    assert check(second, input_ids=PROMPT, attention_mask=torch.ones_like(PROMPT)) == 24
    assert second.last.sources["host"] == 24
    assert check(second, PROMPT, salt="acme") == 0


def test_the_next_turn_reuses_the_answer(wrap):
    cached = wrap(build())
    answered = cached.generate(PROMPT, max_new_tokens=13)
    assert check(cached, torch.cat([answered, PROMPT], 1)) == 32


@pytest.mark.parametrize("rows", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_beams_and_samples_share_the_prompt(wrap, rows):
    cached = wrap(build())
    assert [check(cached, PROMPT, max_new_tokens=9, **rows) for _ in range(2)] == [0, 24]
    assert cached.last.stored_tokens == 24
    assert check(cached, PROMPT) == 24


def keys(model):
    return model.model.layers[0].self_attn.k_proj.weight


@pytest.mark.parametrize(
    "change",
    [
        lambda model: keys(model).detach().mul_(2),
        lambda model: keys(model).data[5, 7].add_(1),
        lambda model: keys(model).data.neg_(),
        lambda model: model.model.norm.weight.data.mul_(2),
        lambda model: model.model.rotary_emb.inv_freq.mul_(2),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.01),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh().eval()),
        lambda model: setattr(model.config, "rms_norm_eps", 0.1),
        lambda model: model.double(),
    ],
)
def test_a_changed_model_misses_and_the_unchanged_one_still_hits(wrap, change):
    model = build()
    cached, twin = wrap(model), wrap(copy.deepcopy(model))
    check(cached, PROMPT)
    change(model)
    assert [check(one, PROMPT) for one in (cached, cached, twin)] == [0, 24, 24]


def test_autocast_is_part_of_the_identity(wrap):
    cached = wrap(build())
    check(cached, PROMPT)
    with torch.autocast("cpu"):
        cached.generate(PROMPT, max_new_tokens=1)
    assert cached.last.reused_tokens == 0


def test_weights_made_under_inference_mode_are_watched_too(wrap):
    with torch.inference_mode():
        model = build()
        cached = wrap(model)
        assert [check(cached, PROMPT) for _ in range(2)] == [0, 24]
        keys(model).mul_(2)
        assert check(cached, PROMPT) == 0


@pytest.mark.parametrize(
    ("reason", "arguments"),
    [
        ("batch of one", {"input_ids": PROMPT.repeat(2, 1)}),
        ("padded", {"attention_mask": (torch.arange(27) > 2).long()[None]}),
        ("padded", {"pad_token_id": int(PROMPT[0, 0])}),
        ("position_ids", {"position_ids": 2 * torch.arange(27)[None]}),
        ("inputs_embeds", {"inputs_embeds": torch.ones(1, 27, 64)}),
        ("use_cache", {"use_cache": False}),
        ("output_hidden_states", {"output_hidden_states": True}),
        ("prompt_lookup", {"generation_config": GenerationConfig(prompt_lookup_num_tokens=2)}),
    ],
)
def test_a_call_that_no_key_describes_runs_uncached(wrap, caplog, reason, arguments):
    cached = wrap(build())
    check(cached, PROMPT)
    for _ in range(2):
        assert check(cached, **{"input_ids": PROMPT, **arguments}) == 0
    assert reason in cached.last.uncached
    assert cached.last.stored_tokens == 0
    assert caplog.text.count("running uncached") == 1
    assert check(cached, PROMPT) == 24


def steered():
    model = build()
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: output + 1)
    return model


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("training", lambda: build().train()),
        ("hook", steered),
        ("DynamicSlidingWindowLayer", lambda: build(MistralConfig(**SHAPE, sliding_window=8))),
        ("later tokens", lambda: build(LlamaConfig(**SHAPE, is_causal=False))),
        ("RoPE", lambda: build(LlamaConfig(**SHAPE, rope_parameters={"rope_type": "dynamic", "factor": 2.0}))),
    ],
)
def test_a_model_that_no_key_describes_runs_uncached(wrap, reason, make):
    cached = wrap(make())
    assert [check(cached, PROMPT) for _ in range(2)] == [0, 0]
    assert reason in cached.last.uncached


def test_without_a_node_the_model_computes(tmp_path):
    with kvmesh.connect(tmp_path / "absent.sock", required=False) as client:
        cached = CachedModel(build(), client, chunk_tokens=CHUNK)
        assert [check(cached, PROMPT) for _ in range(2)] == [0, 0]


def test_a_node_too_small_for_a_chunk_is_a_miss(cluster):
    node = cluster.node(host_memory="4MiB")
    model = build(LlamaConfig(**SHAPE, head_dim=8192))
    node.stop()
    with kvmesh.connect(node.socket, required=False) as client:
        early = CachedModel(model, client, chunk_tokens=24)
        node.start()
        assert client.wait_attached(20)
        for cached in early, CachedModel(model, client, chunk_tokens=24):
            assert check(cached, PROMPT) == 0
            assert "--host-memory" in cached.last.uncached
