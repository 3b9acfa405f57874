"""Weights that change while the engine runs. A stale hit would fail the rig's forward pass."""

import threading

import pytest

from support.nodes import status
from support.vllm_specs import prompt
from support.waiting import until


def update(engine, weight):
    for worker in engine.workers:
        worker.model.load_weights(weight)


def update_unseen(engine, weight):
    for worker in engine.workers:
        worker.model.weight.data[0] = weight


def reset(engine, **options):
    return engine.scheduler.reset_prefix_cache(reset_connector=True, **options)


def reset_only_vllm(engine):
    return engine.scheduler.reset_prefix_cache()


def update_then_reset(engine):
    update_unseen(engine, 2)
    assert reset(engine)


def reset_then_update(engine):
    assert reset(engine)
    engine.drain()
    update_unseen(engine, 2)


def update_without_telling_the_connector(engine):
    update(engine, 2)
    assert reset_only_vllm(engine)


@pytest.mark.parametrize("change", [update_then_reset, reset_then_update, update_without_telling_the_connector])
@pytest.mark.parametrize("options", [{}, {"tp": 2, "asynchronous": True}])
def test_an_updated_engine_shares_with_those_that_have_its_new_weights(start, change, options):
    old, new, engine = prompt(300), prompt(300), start(**options)
    engine.run(old)
    change(engine)
    assert engine.reused(old) == 0
    engine.run(new)
    assert start(weight=2, **options).reused(new) == 256
    assert start(**options).reused(new) == 0
    assert start(**options).reused(old) == 256


def test_engines_updated_differently_do_not_share_while_they_are_fingerprinted(start):
    tokens, engines, go_on = prompt(300), [start(), start()], threading.Event()
    try:
        for weight, engine in enumerate(engines, 2):
            engine.workers[0].connector._worker._background.submit(go_on.wait)
            update_unseen(engine, weight)
            assert reset(engine)
            request = engine.add(tokens, 1)
            engine.step_until(
                lambda engine=engine: engine.counts["stored_bytes"] and not engine.connector._scheduler.pins
            )
            assert request.computed == 300
    finally:
        go_on.set()


def test_after_a_reset_unchanged_weights_hit_again(start):
    tokens, engine = prompt(300), start()
    engine.run(tokens)
    assert reset(engine)
    engine.run(prompt(10))
    assert engine.reused(tokens) == 256


def test_resetting_only_vllms_cache_keeps_the_hits(start):
    tokens, engine = prompt(300), start()
    engine.run(tokens)
    assert reset_only_vllm(engine)
    assert engine.reused(tokens) == 256


def test_an_update_with_no_reset_shares_nothing_until_there_is_one(start, log):
    mixed, later, engine = prompt(300), prompt(300), start()
    engine.run(prompt(20))
    update(engine, 2)
    for tokens in (prompt(300), mixed):
        engine.run(tokens)
    assert start().reused(mixed) == start(weight=2).reused(mixed) == 0
    assert ["reset it" in line for line in log] == [True]
    assert reset_only_vllm(engine)
    for tokens in (prompt(10), later):
        engine.run(tokens)
    assert start(weight=2).reused(later) == 256


@pytest.mark.parametrize(("weight", "expected"), [(1, 256), (2, 0)])
def test_a_reset_that_could_not_empty_the_pool_trusts_only_unchanged_weights(start, weight, expected):
    tokens, engine = prompt(300), start()
    request = engine.add(prompt(20), 50)
    engine.step_until(lambda: request.num_output_tokens)
    assert not reset(engine)
    engine.abort(request)
    update_unseen(engine, weight)
    for one in (prompt(10), tokens):
        engine.run(one)
    assert start(weight=weight).reused(tokens) == expected


def test_a_reset_succeeds_with_saves_in_flight_and_they_keep_their_bytes(start, node):
    tokens, engine = prompt(300), start(blocks=140)
    node.freeze()
    request = engine.add(tokens, 1, sampling={"prompt_logprobs": 1})
    engine.step_until(request.is_finished)
    assert engine.connector._scheduler.pins
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    threading.Timer(1.5, node.thaw).start()
    for _ in range(10):  # enough to overwrite every block
        engine.run(prompt(250), 1)
    until(lambda: engine.workers[0].connector._worker.client.counters()["stored_bytes"] and not status(node).holds)
    assert start().reused(tokens) == 256


def test_sleep_unregisters_and_waking_hits_again(start, node):
    tokens, engine = prompt(300), start(settings={"engine_id": "sleeper"})
    (worker,) = engine.workers

    def registered():
        return any(one.ranks for one in status(node).engines if one.engine.id == "sleeper")

    engine.run(tokens)
    assert registered()
    assert reset(engine, reset_running_requests=True)
    for _ in range(2):
        worker.connector.unregister_kv_caches()
    until(lambda: not registered())
    worker.pages.zero(range(256))
    for _ in range(2):
        worker.connector.restore_kv_caches()
    engine.handshake()
    engine.run(prompt(10))
    assert engine.reused(tokens) == 256


def test_weights_that_cpu_kernels_have_packed_away_are_known_by_their_checkpoint(start, tmp_path):
    def engine(folder, contents):
        (tmp_path / folder).mkdir()
        for name in ("config.json", "model.safetensors"):
            (tmp_path / folder / name).write_text(contents)
        return start(weight=None, change=lambda config: setattr(config.model_config, "model", str(tmp_path / folder)))

    tokens = prompt(300)
    engine("a", "one").run(tokens)
    assert engine("b", "two").reused(tokens) == 0
    assert engine("c", "one").reused(tokens) == 256
