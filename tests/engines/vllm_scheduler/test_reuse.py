"""What one engine computed, another loads. The rig's forward pass checks every byte."""

import pytest
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from support.nodes import status
from support.vllm_specs import FP8, FULL, LOCAL, MAMBA, MLA, MLA_WITH_INDEXER, WINDOW, prompt
from support.waiting import until

MODELS = {
    "full": (FULL, {}, 768),
    "fp8": (FP8, {}, 768),
    "mla": (MLA, {}, 768),
    "mla with an indexer": (MLA_WITH_INDEXER, {"layout": "BLHNC"}, 768),
    "kernel blocks": (FULL, {"split": 8}, 768),
    "window": (WINDOW, {}, 896),
    "window across layers": (WINDOW, {"layout": "BLHNC"}, 896),
    "chunked local": (LOCAL, {}, 768),
    "mamba": (MAMBA, {}, 960),
    "mamba across layers": (MAMBA, {"layout": "BLHNC"}, 960),
    "tp": (FULL, {"tp": 2}, 768),
    "pp": (FULL, {"pp": 2}, 768),
    "pp with a group missing from a stage": (WINDOW[::2] + WINDOW[1::2], {"pp": 2}, 896),
    **{layout.name: (FULL, {"layout": layout.name}, 768) for layout in KVCacheLayout},
}


@pytest.mark.parametrize(("layers", "options", "expected"), MODELS.values(), ids=MODELS)
def test_an_engine_with_another_pool_size_reuses_the_prefix(start, layers, options, expected):
    tokens = prompt(1000)
    assert start(layers, **options).reused(tokens) == 0
    assert start(layers, blocks=300, **options).reused(tokens) == expected


@pytest.mark.parametrize(("layers", "options"), [(FULL, {"tp": 2}), (FULL, {"pp": 2}), (MLA, {"tp": 2})])
def test_ranks_beside_different_nodes_share(start, nodes, layers, options):
    tokens = prompt(600)
    start(layers, beside=nodes, **options).run(tokens)
    reader = start(layers, beside=nodes[::-1], **options)

    def found():
        with reader.connector._scheduler._view.lookup(tokens) as hit:
            return hit.tokens == 512

    until(found)
    assert reader.reused(tokens) == 512


def test_replicated_kv_is_stored_once_and_read_by_every_rank(start):
    tokens, chunk_bytes = prompt(600), 256 * sum(spec.page_size_bytes // spec.block_size for spec in MLA)
    writer, reader = start(MLA, tp=4), start(MLA, tp=4)
    writer.run(tokens)
    assert reader.reused(tokens) == 512
    assert writer.counts["stored_bytes"] == 2 * chunk_bytes
    assert reader.counts["retrieved_bytes"] == 4 * 2 * chunk_bytes


@pytest.mark.parametrize(("layers", "expected"), [(FULL, 512 - 16), (WINDOW, 512 - 128)])
def test_a_hit_on_the_whole_prompt_leaves_its_end_to_compute(start, layers, expected):
    tokens = prompt(512)
    start(layers).run(tokens)
    assert start(layers).reused(tokens) == expected


@pytest.mark.parametrize("layers", [FULL, WINDOW], ids=["full", "window"])
@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("drafter", [None, "ngram"])
def test_a_chats_next_turn_hits_on_the_generated_tokens(start, layers, asynchronous, drafter):
    options = {"asynchronous": asynchronous, "drafter": drafter}
    first_turn = start(layers, **options).run(prompt(450), 63)  # the last token with KV ends a chunk
    assert start(layers, **options).reused([*first_turn.all_token_ids, *prompt(20)]) == 512


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_token_that_was_sampled_but_never_computed_is_not_saved(start, asynchronous):
    first_turn = start(asynchronous=asynchronous).run(prompt(500), 12)
    assert start().reused([*first_turn.all_token_ids, *prompt(20)]) == 256


def test_an_eagle_drafter_recomputes_the_last_block_of_a_hit(start):
    tokens = prompt(600)
    start(drafter="eagle").run(tokens)
    assert start(drafter="eagle").reused(tokens) == 512 - 16


def test_blocks_that_vllm_has_are_not_loaded(start):
    tokens, writer, reader = prompt(1000), start(), start()
    writer.run(tokens)
    assert reader.reused(tokens[:300]) == 256
    reader.counts.clear()
    assert reader.reused(tokens) == 768
    assert reader.counts["loaded_tokens"] == 768 - 288


def test_hits_are_attributed_to_their_tier(start):
    tokens, engine = prompt(600), start()
    start().run(tokens)
    request = engine.add(tokens)
    engine.step_until(lambda: request.num_computed_tokens)
    assert engine.connector.get_external_cache_hit_sources(request, 512) == {CacheHitSource.HOST: 512}
    engine.drain()


def test_prompt_logprobs_compute_everything_and_still_save(start):
    tokens = prompt(600)
    assert start().reused(tokens[:300]) == 0
    assert start().reused(tokens, sampling={"prompt_logprobs": 1}) == 0
    assert start().reused(tokens) == 512


def test_the_node_learns_the_engines_load(start, node):
    engine = start(settings={"engine_id": "loaded", "role": "decode", "engine_url": "http://127.0.0.1:1"})

    def seen():
        return next((one for one in status(node).engines if one.engine.id == "loaded"), None)

    def load():
        return (one := seen()) and (one.requests, one.tokens, one.used_blocks)

    requests = [engine.add(prompt(length), 100) for length in (40, 100)]
    engine.step_until(lambda: all(request.num_output_tokens for request in requests))
    until(lambda: load() == (2, 140, 3 + 7))
    assert (seen().engine.url, seen().engine.total_blocks) == ("http://127.0.0.1:1", 255)
    engine.step_until(lambda: requests[0].num_output_tokens > 18)
    until(lambda: load() == (2, 49 + 113, 4 + 8))
    engine.drain()
    until(lambda: load() == (0, 0, 0))
