import json

import openai
import pytest

from support.http_engine import tokenize
from support.nodes import metric
from support.waiting import until


@pytest.mark.parametrize("form", ["text", "tokens", "chat"])
def test_a_request_goes_to_the_engine_that_has_its_prefix(site, form):
    for engine in site.start_engines("both", "both"):
        text = engine.name * 90
        chat = {"messages": [{"role": "user", "content": text}]}
        body = {"text": {"prompt": text}, "tokens": {"prompt": list(text.encode())}, "chat": chat}[form]
        engine.body, tokens = body, tokenize(body)
        engine.cache.store(tokens, range(256), salt="acme").result()
        until(lambda tokens=tokens: any(one.host_tokens for one in site.ranking(tokens, salt="acme")))
    path = "/v1/chat/completions" if form == "chat" else "/v1/completions"
    # In this order, load alone would not give these engines.
    for engine in [site.engines[index] for index in (0, 1, 1, 0, 0, 1)]:
        response = site.send(path, engine.body | {"cache_salt": "acme"})
        assert response.headers["X-KVMesh-Engine"] == engine.name


def test_new_prompts_are_spread_and_a_repeat_is_a_hit(site):
    site.start_engines("both", "both")
    prompts = [f"{number} " * 300 for number in range(4)]
    chosen = [site.complete(prompt)[0] for prompt in prompts]
    assert set(chosen) == set(site.engines)
    assert site.complete(prompts[0]) == (chosen[0], 512)


def test_all_that_shapes_a_chat_prompt_reaches_the_tokenizer(site):
    (engine,) = site.start_engines("both")
    shaping = {"messages": [{"role": "user", "content": "hi"}], "tools": [{"type": "function"}]}
    shaping |= {"add_generation_prompt": False, "add_special_tokens": True}
    others = {"temperature": 0, "reasoning_effort": "low", "chat_template_kwargs": {"tone": "dry"}}
    assert site.send("/v1/chat/completions", shaping | others).status == 200
    variables = {"tone": "dry", "reasoning_effort": "low", "enable_thinking": True}
    assert engine.tokenized == [{"model": site.model, "chat_template_kwargs": variables} | shaping]


def test_a_request_with_media_goes_by_load(site):
    (engine,) = site.start_engines("both")
    before = metric(site.gateway, "kvmesh_gateway_routes_total", by="load")
    content = [{"type": "text", "text": "what is it?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    assert site.send("/v1/chat/completions", {"messages": [{"role": "user", "content": content}]}).status == 200
    assert not engine.tokenized
    assert metric(site.gateway, "kvmesh_gateway_routes_total", by="load") == before + 1


@pytest.mark.filterwarnings("ignore:deprecated")  # the completions endpoint
def test_the_openai_client_lists_models_and_adapters_and_streams(site):
    site.start_engines("both", adapters={"org/tuned": "f1"})
    with openai.OpenAI(base_url=f"http://{site.gateway.address}/v1", api_key="key", max_retries=0) as client:
        assert {site.model, "org/tuned"} <= {model.id for model in client.models.list()}
        assert client.models.retrieve("org/tuned").id == "org/tuned"
        stream = client.completions.create(model="org/tuned", prompt="hello", stream=True)
        assert [event.choices[0].text for event in stream] == ["hello"]
        with pytest.raises(openai.NotFoundError, match="no engine serves the model 'other'"):
            client.completions.create(model="other", prompt="hello")


@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_requests_go_by_load_while_the_controller_is_away(site, fault):
    site.start_engines("both", "both")
    getattr(site.controller, fault)()
    try:
        assert {site.complete()[0] for _ in range(30)} == set(site.engines)
        assert site.model in [model["id"] for model in json.loads(site.send("/v1/models", method="GET").data)["data"]]
    finally:
        site.controller.thaw() if fault == "freeze" else site.controller.start()
    before = metric(site.gateway, "kvmesh_gateway_routes_total", by="prefix")
    until(
        lambda: (
            site.complete("long " * 60) and metric(site.gateway, "kvmesh_gateway_routes_total", by="prefix") > before
        )
    )


def test_an_engine_serves_on_when_its_node_has_gone(site):
    (engine,) = site.start_engines("both")
    site.nodes[0].stop()
    try:
        until(lambda: not site.ranking())
        site.send("/v1/models/unknown", method="GET")
        assert site.complete() == (engine, 0)
    finally:
        site.nodes[0].start()
