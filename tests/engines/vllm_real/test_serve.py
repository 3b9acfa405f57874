"""Real `vllm serve` processes, and an OpenAI client."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.nodes import at_rest, tier
from support.vllm_processes import MODEL
from support.waiting import until

pytestmark = pytest.mark.timeout(1200)

BEFORE_EXPIRY_S = 8  # a lease that was forgotten would last 10 s
QUESTIONS = ["Tell me a long story about them.", "What happened next?", "How did it end?"]
ANIMALS = ["otters", "camels", "ravens", "wolves", "geese"]


def report(animal, lines):
    return " ".join(f"On day {day} we saw {day * 7 % 13} {animal} by the river." for day in range(lines))


def ask(server, messages, max_tokens=40, **body):
    return server.openai().chat.completions.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=max_tokens, extra_body={"ignore_eos": True, **body}
    )


def text(response):
    return response.choices[0].message.content


def chat(server, animal, before_turn=lambda turn, messages: None, **body):
    messages = [{"role": "system", "content": report(animal, 15)}]
    for turn, question in enumerate(QUESTIONS):
        messages.append({"role": "user", "content": question})
        before_turn(turn, messages)
        messages.append({"role": "assistant", "content": text(ask(server, messages, **body))})
    return messages


def abandon(server, messages):
    client = server.openai()
    with client.chat.completions.create(model=MODEL, messages=messages, max_tokens=500, stream=True) as stream:
        next(iter(stream))


def test_chats_are_answered_as_without_a_cache_through_preemption_aborts_and_a_restart(site):
    server, node = site.servers[0], site.nodes[0]
    node.stop()
    with ThreadPoolExecutor(len(ANIMALS)) as users:
        uncached = list(users.map(lambda animal: chat(server, animal, cache_salt="no node"), ANIMALS))
        site.revive()
        preempted = server.growth("vllm:num_preemptions_total")
        loaded, restarted = server.growth("kvmesh_connector_loaded_tokens_total"), threading.Lock()

        def trouble(turn, messages):
            if turn == 1:
                abandon(server, messages)
            if turn == 2 and restarted.acquire(blocking=False):
                node.kill()
                node.start()

        assert list(users.map(lambda animal: chat(server, animal, trouble), ANIMALS)) == uncached
    assert preempted()
    assert loaded()

    site.revive()
    messages = uncached[0][:-1]
    assert text(ask(server, messages, cache_salt="after")) == uncached[0][-1]["content"]
    until(lambda: tier(node).chunks)
    at_rest(node, timeout_s=BEFORE_EXPIRY_S)


def hand_off(site, messages, salt):
    params = {"do_remote_decode": True, "kvmesh_destination": site.nodes[1].address}
    return ask(site.servers[0], messages, 1, cache_salt=salt, kv_transfer_params=params).kv_transfer_params


def test_a_decoder_answers_as_one_server_would_and_computes_one_prompt_token(site):
    messages, decoder = [{"role": "user", "content": report("herons", 36)}], site.servers[1]
    alone = ask(decoder, messages, 16, cache_salt=secrets.token_hex())
    computed = decoder.growth("vllm:prompt_tokens_by_source_total", "local_compute")
    loaded = decoder.growth("kvmesh_connector_loaded_tokens_total")
    decoded = ask(decoder, messages, 16, cache_salt="s", kv_transfer_params=hand_off(site, messages, "s"))
    assert text(decoded) == text(alone)
    assert (loaded(), computed()) == (decoded.usage.prompt_tokens - 1, 1)
    at_rest(*site.nodes, timeout_s=BEFORE_EXPIRY_S)


def test_the_answer_is_right_when_the_prefill_side_is_killed_midway(site):
    """One ticket is out but not yet pulled, and another prompt's chunks are on their way."""
    (prefill, decoder), salt = site.servers, "killed"
    ticketed, cut_short = ([{"role": "user", "content": report(*one)}] for one in (("moles", 20), ("storks", 70)))
    params = ask(
        prefill, ticketed, 1, cache_salt=salt, kv_transfer_params={"do_remote_decode": True}
    ).kv_transfer_params
    with ThreadPoolExecutor(1) as user:
        chunks = tier(site.nodes[1]).chunks
        prefilling = user.submit(hand_off, site, cut_short, salt)
        until(lambda: tier(site.nodes[1]).chunks > chunks, 120)
        prefill.kill()
        site.nodes[0].kill()
        assert prefilling.exception() is not None

    failed = decoder.growth("kvmesh_connector_failed_loads_total")
    decoded = ask(decoder, ticketed, 8, cache_salt=salt, kv_transfer_params=params)
    assert text(decoded) == text(ask(decoder, ticketed, 8, cache_salt=secrets.token_hex()))
    retried = ask(decoder, cut_short, 8, cache_salt=salt)
    assert retried.usage.prompt_tokens_details.cached_tokens >= 256
    assert text(retried) == text(ask(decoder, cut_short, 8, cache_salt=secrets.token_hex()))
    assert failed() == 1
    at_rest(site.nodes[1])
