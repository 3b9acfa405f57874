"""Prefill on one engine and decode on another, beside another node."""

from types import SimpleNamespace

import pytest

from support.nodes import at_rest, status
from support.vllm_specs import FULL, LOCAL, MAMBA, MLA, WINDOW, prompt
from support.waiting import until

PREFILL = {"do_remote_decode": True}
MODELS = {
    "full": (FULL, {}),
    "window": (WINDOW, {}),
    "chunked local": (LOCAL, {}),
    "mamba": (MAMBA, {}),
    "mla at tp 2": (MLA, {"tp": 2}),
    "asynchronous pp": (FULL, {"pp": 2, "asynchronous": True}),
}


def received_bytes(node):
    return sum(peer.received_bytes for peer in status(node).peers)


@pytest.mark.parametrize(("layers", "options"), MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("pushed", [False, True])
def test_the_decoder_computes_one_prompt_token(start, nodes, layers, options, pushed):
    prefill, decode = (start(layers, beside=node, **options) for node in nodes)
    params = PREFILL | {"kvmesh_destination": nodes[1].address} if pushed else PREFILL
    for length in (9, 512, 513, 528, 1000):
        tokens = prompt(length)
        response = prefill.run(tokens, 1, params).response_params
        assert decode.run(tokens, 5, response).computed == 1 + 4, length
    assert prefill.counts["published_hand_offs"] == decode.counts["pulled_hand_offs"] == 5


def test_ranks_beside_different_nodes_hand_over(start, nodes):
    tokens = prompt(600)
    response = start(beside=nodes, tp=2).run(tokens, 1, PREFILL).response_params
    assert start(beside=nodes[::-1], tp=2).reused(tokens, params=response) == 599


@pytest.mark.parametrize("layers", [FULL, WINDOW, MAMBA], ids=["full", "window", "mamba"])
def test_both_sides_may_already_have_part_of_the_prompt(start, nodes, layers):
    tokens, (prefill, decode) = prompt(900), (start(layers, beside=node) for node in nodes)
    prefill.run(tokens[:700])
    decode.run(tokens[:300])
    assert decode.reused(tokens, params=prefill.run(tokens, 1, PREFILL).response_params) == 899


def test_chunks_travel_while_the_prefill_is_still_running(start, nodes):
    tokens, before = prompt(1500), received_bytes(nodes[1])
    prefill, decode = (start(beside=node) for node in nodes)
    request = prefill.add(tokens, 1, PREFILL | {"kvmesh_destination": nodes[1].address})
    prefill.step_until(lambda: request.computed)
    until(lambda: received_bytes(nodes[1]) - before == 512 * 4 * 64)
    assert request.computed == 512
    prefill.drain()
    assert decode.reused(tokens, params=request.response_params) == 1499


def test_a_window_that_starts_in_a_chunk_still_being_saved_is_handed_over(start, nodes):
    tokens, (prefill, decode) = prompt(550), (start(WINDOW, beside=node, step_tokens=544) for node in nodes)
    nodes[0].freeze()
    request = prefill.add(tokens, 1, PREFILL, sampling={"prompt_logprobs": 1})
    prefill.step_until(request.is_finished)
    nodes[0].thaw()
    prefill.drain()
    assert decode.reused(tokens, params=request.response_params) == 549


def test_parallel_samples_share_a_ticket(start, nodes):
    tokens, decode = prompt(1500), start(beside=nodes[1], blocks=135)
    response = start().run(tokens, 1, PREFILL).response_params
    samples = [decode.add(tokens, 1, response) for _ in range(3)]
    decode.drain()
    assert [sample.computed for sample in samples] == [1, 1, 1]


@pytest.mark.parametrize("ticket", ["nonsense", "\n" * 5000, 7, None], ids=["text", "long", "number", "none"])
def test_a_bad_ticket_falls_back_to_the_cache(start, ticket):
    tokens = prompt(300)
    start().run(tokens)
    assert start().reused(tokens, params={"do_remote_prefill": True, "kvmesh_ticket": ticket}) == 256


def test_a_ticket_for_another_prompt_loads_nothing(start):
    response = start().run(prompt(300), 1, PREFILL).response_params
    assert start().reused(prompt(300), params=response) == 0


@pytest.mark.parametrize("destination", ["nonsense", "\n", 7])
def test_a_bad_destination_fails_no_request(start, nodes, destination):
    tokens = prompt(600)
    response = start().run(tokens, 1, PREFILL | {"kvmesh_destination": destination}).response_params
    assert start(beside=nodes[1]).reused(tokens, params=response) == 599


def test_a_prefill_engine_with_no_node_gives_no_ticket(start, tmp_path):
    engine = start(beside=SimpleNamespace(socket=tmp_path / "none"), attached=False)
    assert engine.run(prompt(300), 1, PREFILL).response_params is None


def test_an_expired_ticket_leaves_its_whole_chunks(start, node):
    tokens = prompt(600)
    response = start(settings={"hand_off_ttl": 0.01}).run(tokens, 1, PREFILL).response_params
    at_rest(node)
    assert start().reused(tokens, params=response) == 512


def test_an_aborted_request_drops_its_ticket(start):
    """The fixture checks that nothing stays leased."""
    tokens, prefill, decode = prompt(600), start(), start()
    request = prefill.add(tokens, 100, PREFILL)
    prefill.step_until(lambda: request.num_output_tokens and not prefill.connector._scheduler.pins)
    prefill.abort(request)
    assert request.response_params is None
    decode.abort(decode.add(tokens, 1, prefill.run(tokens, 1, PREFILL).response_params))
    decode.drain()
