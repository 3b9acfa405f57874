"""The `openai` client, a gateway, and two real vLLM servers."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.nodes import metric
from support.vllm_processes import MODEL
from support.waiting import until

pytestmark = pytest.mark.timeout(1200)


def story(animal, days=40):
    text = " ".join(f"On day {day} we saw {day * 7 % 13} {animal} by the river." for day in range(days))
    return [{"role": "user", "content": [{"type": "text", "text": text}, {"type": "text", "text": "Sum it up."}]}]


def ask(client, messages, salt, **options):
    """The answer, and the id of the engine that gave it."""
    response = client.chat.completions.with_raw_response.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=12, extra_body={"cache_salt": salt}, **options
    )
    return response.parse(), response.headers.get("X-KVMesh-Engine")


def text(answer):
    return answer.choices[0].message.content


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


@pytest.fixture
def admin(site):
    with site.controller.admin() as admin:
        yield admin


@pytest.fixture
def engines(site, admin):
    """Their ids, in the order of the servers."""

    def listed():
        ids = {one.status.engine.url: one.status.engine.id for one in admin.route().engines}
        return all(server.url in ids for server in site.servers) and [ids[server.url] for server in site.servers]

    return until(listed)


@pytest.fixture
def gateway(site, engines):
    gateway = site.cluster.gateway(controllers=[site.controller])
    gateway.openai = openai.OpenAI(base_url=f"http://{gateway.address}/v1", api_key="-", max_retries=0, timeout=300)
    yield gateway
    gateway.openai.close()
    assert gateway.stop() == 0


@pytest.mark.filterwarnings("ignore:deprecated")  # the completions endpoint
def test_a_chat_goes_to_the_server_that_has_its_prefix(site, admin, engines, gateway):
    salt, chats = secrets.token_hex(8), [story("otters"), story("camels")]
    assert [model.id for model in gateway.openai.models.list()] == [MODEL]
    expected = [text(ask(server.openai(), chat, salt)[0]) for server, chat in zip(site.servers, chats, strict=True)]
    for server, chat in zip(site.servers, chats, strict=True):
        body = {"messages": chat}
        tokens = server.openai().post(f"{server.url}/tokenize", body=body, cast_to=object)["tokens"]
        until(
            lambda tokens=tokens: any(one.host_tokens >= 512 for one in admin.route(MODEL, tokens, salt=salt).engines)
        )

    # Only the right tokens, chat template included, give this order. Load alone would alternate.
    for index in (1, 1, 0, 0):
        answer, engine = ask(gateway.openai, chats[index], salt)
        assert (engine, text(answer)) == (engines[index], expected[index])
        assert cached(answer) >= 512
    stream, _ = ask(gateway.openai, chats[0], salt, stream=True)
    assert "".join(event.choices[0].delta.content or "" for event in stream) == expected[0]

    assert gateway.openai.completions.create(model=MODEL, prompt="Once", max_tokens=3).usage.completion_tokens == 3
    with pytest.raises(openai.BadRequestError, match="1536"):
        ask(gateway.openai, story("geese", 200), salt)


def test_prefill_and_decode_give_one_servers_answer_even_if_the_prefill_dies(site, admin, engines, gateway):
    prefiller, chat = site.servers[0], story("ravens")
    expected = text(ask(site.servers[1].openai(), chat, secrets.token_hex(8))[0])
    admin.switch_role(engines[0], "prefill")
    admin.switch_role(engines[1], "decode")
    try:
        until(lambda: [one.status.engine.id for one in admin.route(MODEL, role="prefill").engines] == engines[:1])
        computed = site.servers[1].growth("vllm:prompt_tokens_by_source_total", "local_compute")
        answer, engine = ask(gateway.openai, chat, secrets.token_hex(8))
        assert (engine, text(answer)) == (engines[1], expected)
        assert until(computed) == 1

        with ThreadPoolExecutor(1) as caller:
            received = metric(site.nodes[1], "kvmesh_transfer_received_bytes_total")
            asked = caller.submit(ask, gateway.openai, chat, secrets.token_hex(8))
            until(lambda: metric(site.nodes[1], "kvmesh_transfer_received_bytes_total") > received, 120)
            prefiller.kill()
            assert text(asked.result()[0]) == expected
        outcomes = [metric(gateway, "kvmesh_gateway_hand_offs_total", outcome=one) for one in ("ticket", "recomputed")]
        assert outcomes == [1, 1]
    finally:
        admin.switch_role(engines[1], "both")
        if prefiller.process.returncode is None:
            admin.switch_role(engines[0], "both")
