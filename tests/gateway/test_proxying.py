import asyncio
import contextlib
import gzip
import http.client
import json
import threading

import pytest
from aiohttp import web

from kvmesh_gateway.endpoints import MAX_BODY_BYTES
from support.waiting import until

PATH = "/v1/completions"


async def first_event(request):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(b"data: 1\n\n")
    return response


def test_headers_errors_and_bodies_pass_through_and_are_not_retried(site):
    async def refuses(request):
        headers = [("Retry-After", "7"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "gzip")]
        return web.Response(status=503, body=gzip.compress(b"busy"), headers=headers)

    for engine in site.start_engines("both", "both"):
        engine.behave = refuses
    headers = {"Authorization": "Bearer key", "X-Trace": "t", "Connection": "X-Hop", "X-Hop": "1"}
    body = {"prompt": "caf\u00e9", "seed": 2**70, "unknown": [0.1, None]}
    for _ in range(3):
        response = site.send(f"{PATH}?a=%20b", body, headers)
    assert (response.status, gzip.decompress(response.data)) == (503, b"busy")
    assert (response.headers["Retry-After"], response.headers.get_all("Set-Cookie")) == ("7", ["a=1", "b=2"])
    seen = site.engines[0].seen + site.engines[1].seen
    assert len(seen) == 3
    for one in seen:
        assert (one.path, one.body) == (f"{PATH}?a=%20b", {"model": site.model} | body)
        assert (one.headers["Authorization"], one.headers["X-Trace"]) == ("Bearer key", "t")
        assert "X-Hop" not in one.headers and "Cookie" not in one.headers


def test_callers_cannot_steer_kv(site):
    (engine,) = site.start_engines("both")
    steering = {"kv_transfer_params": {"do_remote_decode": True, "kvmesh_destination": site.nodes[1].address}}
    site.complete(**steering, vllm_xargs=steering)
    assert "kv_transfer_params" not in json.dumps(engine.seen[0].body)


def test_the_salt_comes_from_the_trusted_header_alone(site):
    (engine,) = site.start_engines("both")
    gateway = site.cluster.gateway("--salt-header", "X-Tenant", controllers=[site.controller])
    body = {"prompt": "hello", "cache_salt": "victim"}
    assert site.send(PATH, body, {"x-tenant": "acme"}, gateway=gateway).status == 200
    for headers in ({}, {"X-Tenant": ""}, {"X-Tenant": "a", "x-tenant": "b"}, {"X-Tenant": "\xff"}):
        assert site.send(PATH, body, headers, gateway=gateway).status == 400
    assert [one.body["cache_salt"] for one in engine.seen] == ["acme"]
    assert gateway.stop() == 0
    assert "acme" not in gateway.output()


@pytest.mark.parametrize("streaming", [False, True])
def test_a_caller_that_hangs_up_cancels_the_request(site, streaming):
    (engine,), cancelled = site.start_engines("both"), threading.Event()

    async def never_ends(request):
        try:
            if streaming:
                await first_event(request)
            await asyncio.Future()
        finally:
            cancelled.set()

    engine.behave = never_ends
    with contextlib.closing(site.begin(PATH, {"prompt": "hello"})) as connection:
        until(lambda: engine.seen)
        if streaming:
            assert connection.getresponse().readline() == b"data: 1\n"
        assert not cancelled.is_set()
    assert cancelled.wait(20)


def test_an_engine_that_fails_before_its_first_byte_is_replaced(site):
    async def dies_once(request):
        if sum(len(engine.seen) for engine in site.engines) == 1:
            await (response := web.StreamResponse()).prepare(request)
            request.transport.close()
            return response

    for engine in site.start_engines("both", "both"):
        engine.behave = dies_once
    site.complete()
    assert [len(engine.seen) for engine in site.engines] == [1, 1]


def test_an_answer_that_breaks_off_is_not_retried_and_does_not_look_whole(site):
    has_read = threading.Event()

    async def dies(request):
        response = await first_event(request)
        await asyncio.to_thread(has_read.wait, 20)
        request.transport.close()
        return response

    for engine in site.start_engines("both", "both"):
        engine.behave = dies
    with contextlib.closing(site.begin(PATH, {"prompt": "hello"})) as connection:
        response = connection.getresponse()
        assert response.readline() == b"data: 1\n"
        has_read.set()
        with pytest.raises(http.client.IncompleteRead):
            response.read()
    assert sum(len(engine.seen) for engine in site.engines) == 1


def test_dead_engines_are_passed_over_until_none_is_left(site):
    first, second = site.start_engines("both", "both")
    first.die()
    assert {site.complete(f"{number}")[0] for number in range(4)} == {second}
    second.die()
    response = site.send(PATH, {"prompt": "hello"})
    assert (response.status, json.loads(response.data)["error"]["type"]) == (502, "server_error")


def test_an_engine_that_freezes_is_replaced_and_a_slow_one_is_not(site):
    slow_may_end = threading.Event()

    async def behave(request):
        if (await request.json())["prompt"] == "slow":
            await asyncio.to_thread(slow_may_end.wait, 60)
        elif len(site.engines[0].seen) + len(site.engines[1].seen) == 2:
            next(engine for engine in site.engines if request.host in engine.url).freeze()
            await asyncio.Future()

    for engine in site.start_engines("both", "both"):
        engine.behave = behave
    with contextlib.closing(site.begin(PATH, {"prompt": "slow"})) as slow:
        busy = until(lambda: next((engine for engine in site.engines if engine.seen), None))
        assert site.complete()[0] is busy
        slow_may_end.set()
        assert slow.getresponse().headers["X-KVMesh-Engine"] == busy.name
    assert sorted(len(engine.seen) for engine in site.engines) == [1, 2]


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b"", {}, 400),
        (b"[1]", {}, 400),
        (b"\xff{", {}, 400),
        (b"[" * 100_000, {}, 400),
        (b'{"model": 5}', {}, 400),
        (b'{"model": "\\ud800"}', {}, 400),
        (b'{"model": "m", "cache_salt": [1]}', {}, 400),
        (b'{"model": "no\\nsuch"}', {}, 404),
        (b"{}", {"Content-Length": str(MAX_BODY_BYTES + 1)}, 413),
    ],
    ids=range(9),
)
def test_a_bad_request_gets_an_error_in_openais_form(site, body, headers, status):
    response = site.send(PATH, body, headers)
    assert (response.status, json.loads(response.data)["error"]["type"]) == (status, "invalid_request_error")


def test_a_mistake_that_the_gateway_need_not_judge_is_left_to_the_engine(site):
    async def refuses(request):
        return web.Response(status=422)

    site.start_engines("both")[0].behave = refuses
    for prompt in (None, 5, [], [[]], [-1], [2**40], [1.5], [1, "a"], [[1], [2]], [None], {"a": 1}):
        assert site.send(PATH, {"prompt": prompt}).status == 422
    for messages in ([], [{"role": "user", "content": [5, {"type": []}]}]):
        assert site.send("/v1/chat/completions", {"messages": messages, "chat_template_kwargs": 5}).status == 422


def test_odd_headers_encodings_and_nesting_never_crash_it(site):
    site.start_engines("both")
    body = json.dumps({"model": site.model, "prompt": "hello"}).encode()
    assert site.send(PATH, gzip.compress(body), {"Content-Encoding": "gzip"}).status == 200
    assert site.send(PATH, body, {"Content-Encoding": "gzip"}).status == 400
    assert site.send(PATH, b"\xef\xbb\xbf" + body, {"X-Name": "caf\xe9"}).status == 200
    assert site.send(PATH, body, {"Authorization": "secret\0"}).status == 400
    assert "secret" not in site.gateway.output()
    for depth in range(940, 1000):
        nested = body[:-1] + b', "x": ' + b"[" * depth + b"]" * depth + b"}"
        response = site.send(PATH, nested)
        assert response.status == 400 or "X-KVMesh-Engine" in response.headers
