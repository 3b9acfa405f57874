"""Change one thing that decides the KV, and there is no hit. What a key cannot describe runs uncached."""

import dataclasses
import shutil

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1 import kv_cache_interface as specs

import kvmesh
from support.vllm_specs import FP8, FULL, attention, prompt, state


def rope(config):
    config.model_config.hf_config.rope_parameters["rope_theta"] = 5.0


def cache_dtype(config):
    config.cache_config.cache_dtype = "fp8_e5m2"


def moved(config):
    config.model_config.model = config.model_config.hf_config._name_or_path = "/elsewhere"


def image(identity, offset=4):
    return [MultiModalFeatureSpec(None, "image", identity, PlaceholderRange(offset, 20))]


def adapter(folder, contents, lora_id=1, **fields):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_text(contents)
    return LoRARequest("name", lora_id, str(folder), **fields)


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        (FP8, {"weight": 2}),
        (FP8, {"change": rope}),
        (FP8, {"change": cache_dtype}),
        (FP8, {"layout": "LBHNC"}),
        (FP8, {"tp": 2}),
        (FP8, {"pp": 2}),
        (FULL, {}),
        ([dataclasses.replace(spec, block_size=32) for spec in FP8], {}),
    ],
)
def test_an_engine_that_differs_misses(start, layers, options):
    tokens = prompt(300)
    start(FP8).run(tokens)
    assert start(layers, **options).reused(tokens) == 0
    assert start(FP8, change=moved).reused(tokens) == 256


def test_salt_and_media_are_in_the_key(start):
    tokens, writer, reader = prompt(300), start(), start()
    for engine in (writer, reader):
        engine.scheduler._try_schedule_encoder_inputs = lambda _, __, tokens, budget, **___: (
            [],
            tokens,
            budget,
            [],
            [],
        )
    writer.run(tokens, cache_salt="a", mm_features=image("cat"))
    for salt, media in [(None, image("cat")), ("b", image("cat")), ("a", image("dog")), ("a", image("cat", 5))]:
        assert reader.reused(tokens, cache_salt=salt, mm_features=media) == 0
    assert reader.reused(tokens, cache_salt="a", mm_features=image("cat")) == 256


def test_an_adapter_is_known_by_its_contents(start, tmp_path):
    tokens, writer = prompt(300), start()
    writer.run(tokens, lora_request=adapter(tmp_path / "a", "one"))
    assert start().reused(tokens) == 0
    assert start().reused(tokens, lora_request=adapter(tmp_path / "b", "two")) == 0
    assert start().reused(tokens, lora_request=adapter(tmp_path / "c", "one", lora_id=7)) == 256
    assert writer.connector._scheduler._view.engine.adapters == {"name": kvmesh.fingerprint(tmp_path / "a")}


def test_an_adapter_overwritten_after_vllm_loaded_it_poisons_nothing(start, tmp_path):
    tokens, engine = prompt(300), start()
    engine.workers[0].add_lora(adapter(tmp_path, "old"))
    engine.run(tokens, lora_request=adapter(tmp_path, "new"))
    assert start().reused(tokens, lora_request=adapter(tmp_path, "new")) == 0


def test_an_adapter_replaced_in_place_runs_uncached(start, tmp_path):
    tokens, engine = prompt(300), start()
    engine.run(tokens, lora_request=adapter(tmp_path, "old"))
    assert engine.scheduler.reset_prefix_cache()
    assert engine.reused(tokens, lora_request=adapter(tmp_path, "new", load_inplace=True)) == 0
    assert engine.counts["uncached_requests"] == 1


def test_an_adapter_whose_files_are_gone_runs_uncached(start, tmp_path):
    engine, lora = start(), adapter(tmp_path / "a", "one")
    engine.workers[0].add_lora(lora)
    shutil.rmtree(tmp_path / "a")
    engine.run(prompt(300), lora_request=lora)
    assert engine.counts == {"uncached_requests": 1}


@pytest.mark.parametrize(
    ("extras", "reason"),
    [({"prompt_embeds": torch.zeros(300, 8)}, "embeddings"), ({"cache_salt": "s" * 2000}, "salt is 2000 bytes")],
)
def test_a_request_that_cannot_be_keyed_runs_uncached_and_says_so_once(start, log, extras, reason):
    engine = start()
    for _ in range(2):
        engine.run(prompt(300), **extras)
    assert engine.counts == {"uncached_requests": 2}
    assert [reason in line for line in log] == [True]


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ([attention(specs.RSWASpec, rswa_window=512)], "unknown kind RSWASpec"),
        ([attention(non_causal=True)], "not causal"),
        ([state("none"), attention(block_size=64)], "--mamba-cache-mode align"),
    ],
)
def test_a_model_that_cannot_be_copied_runs_uncached_and_says_so_once(start, log, layers, reason):
    tokens = prompt(300)
    for _ in range(2):
        assert start(layers, attached=False).reused(tokens) == 0
    assert [reason in line for line in log] == [True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sockets": "x"}, "no setting 'sockets'"),
        ({"role": "boss"}, "give prefill, decode or both"),
        ({"chunk_tokens": "256"}, "positive number"),
        ({"hand_off_ttl": -1}, "positive number"),
        ({"chunk_tokens": 100}, "multiple of 16"),
    ],
)
def test_a_bad_setting_stops_the_start(start, settings, message):
    with pytest.raises(kvmesh.InvalidRequest, match=message):
        start(settings=settings)
