"""Whatever happens to the cache, requests are answered from right KV, and every block comes back."""

import random
import threading
import time

import pytest
from vllm.v1.request import RequestStatus

from support.nodes import at_rest
from support.vllm_specs import FULL, MAMBA, WINDOW, prompt
from support.waiting import until

MODELS = pytest.mark.parametrize("layers", [FULL, WINDOW, MAMBA], ids=["full", "window", "mamba"])


def looked_up(engine, tokens):
    request = engine.add(tokens, 1)
    until(lambda: engine.connector._scheduler._sequences[request.request_id].hit is not None)
    return request


@MODELS
@pytest.mark.parametrize("tp", [1, 2])
def test_chunks_that_vanish_after_the_lookup_are_computed(start, node, layers, tp):
    tokens, engine = prompt(600), start(layers, tp=tp)
    start(layers, tp=tp).run(tokens)
    request = looked_up(engine, tokens)
    with node.admin() as admin:
        admin.clear()
    engine.drain()
    assert (request.status, request.computed) == (RequestStatus.FINISHED_LENGTH_CAPPED, 600)
    assert (engine.counts["failed_loads"], engine.counts["lookups"]) == (1, 1)
    assert start(layers, tp=tp).reused(tokens) >= 512


def test_a_load_that_fails_midway_keeps_what_arrived(start, node):
    tokens, engine = prompt(1000), start()
    start().run(tokens)
    request = looked_up(engine, tokens)
    with node.admin() as admin:
        admin.clear()
    start().run(tokens[:300])
    engine.drain()
    assert request.computed == 1000 - 256


@MODELS
def test_a_request_aborted_during_its_load_saves_nothing_and_frees_its_blocks(start, node, layers):
    tokens, engine = prompt(600), start(layers)
    start(layers).run(tokens)
    request = looked_up(engine, tokens)
    node.freeze()
    engine.step_until(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    engine.connector._scheduler._sequences[request.request_id].saved_tokens = 0  # as after a reset
    engine.abort(request)
    engine.step()
    assert not engine.connector._scheduler.pins
    assert engine.pool.get_num_free_blocks() < 255
    node.thaw()
    engine.drain()


def test_a_request_that_waits_for_blocks_looks_up_once(start):
    tokens, engine = prompt(1500), start(blocks=140)
    start().run(tokens)
    engine.add(prompt(1500), 100)
    waiting = engine.add(tokens, 1)
    engine.drain()
    assert (waiting.computed, engine.counts["lookups"]) == (1500 - 1280, 2)


def test_a_preempted_request_loads_the_tokens_that_it_had_generated(start):
    engine = start()
    request = engine.add(prompt(200), 100)
    engine.step_until(lambda: request.num_tokens > 280 and not engine.connector._scheduler.pins)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    assert (request.num_preemptions, engine.counts["loaded_tokens"]) == (1, 256)


@pytest.mark.parametrize(
    ("layers", "blocks"), [(FULL, 140), (WINDOW, 220), (MAMBA, 45)], ids=["full", "window", "mamba"]
)
def test_a_slow_save_keeps_its_blocks_after_its_request_has_finished(start, node, layers, blocks):
    tokens, engine, no_lookup = prompt(300), start(layers, blocks=blocks), {"prompt_logprobs": 1}
    node.freeze()
    threading.Timer(1.5, node.thaw).start()
    for one in (tokens, *(prompt(250) for _ in range(30))):  # enough to overwrite every free block
        engine.step_until(engine.add(one, 1, sampling=no_lookup).is_finished)
    engine.drain()
    assert start(layers).reused(tokens) == 256


def test_the_engine_serves_without_a_node_and_attaches_when_one_appears(start, cluster):
    tokens, late = prompt(300), cluster.node()
    late.stop()
    engine = start(beside=late, attached=False)
    assert engine.reused(prompt(300)) == 0
    late.start()
    engine.wait_attached().run(tokens)
    assert start(beside=late).reused(tokens) == 256


def test_a_frozen_node_never_blocks_a_step_nor_pins_more_than_half_the_pool(start, cluster):
    frozen = cluster.node()
    engine = start(beside=frozen, blocks=200)
    frozen.freeze()
    requests = [engine.add(prompt(600), 1, sampling={"prompt_logprobs": 1}) for _ in range(8)]
    started = time.monotonic()
    engine.step_until(lambda: all(request.is_finished() for request in requests))
    assert time.monotonic() - started < 4, "a step waited for a transfer's deadline"
    assert 199 - 100 <= engine.pool.get_num_free_blocks() < 199
    assert engine.counts["dropped_stores"]
    assert engine.reused(prompt(600)) == 0


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        (FULL, {"blocks": 135}),
        (FULL, {"blocks": 135, "asynchronous": True, "drafter": "ngram", "tp": 2}),
        (WINDOW, {"blocks": 170, "asynchronous": True, "pp": 2, "step_tokens": 128}),
        (MAMBA, {"blocks": 45}),
    ],
)
def test_chats_survive_preemption_aborts_and_a_restart(start, cluster, layers, options):
    own, dice = cluster.node(), random.Random(1)
    engine, requests = start(layers, beside=own, **options), []
    chats = [engine.add(prompt(dice.randrange(200, 500)), 120) for _ in range(6)]
    while len(requests) < 24:
        engine.step()
        for position, request in enumerate(chats):
            if dice.random() < 0.001:
                engine.abort(request)
            if request.is_finished():
                requests.append(request)
                history = request.all_token_ids if request.num_tokens < 900 else request.all_token_ids[:300]
                chats[position] = engine.add([*history, *prompt(dice.randrange(8, 100))], dice.randrange(1, 200))
                if len(requests) == 10:
                    own.kill()
                    own.start()
    engine.drain()
    assert {request.status for request in requests} <= {
        RequestStatus.FINISHED_LENGTH_CAPPED,
        RequestStatus.FINISHED_ABORTED,
    }
    assert sum(request.num_preemptions for request in requests)
    assert engine.counts["loaded_tokens"]
    at_rest(own, timeout_s=8)
