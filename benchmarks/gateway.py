"""The time that the gateway adds to a request, with a real controller and node, and engines that answer at once."""

import asyncio
import http.client
import json
import os
import statistics
import sys
import time
from collections.abc import Iterator

import aiohttp
import numpy as np
import uvloop
from aiohttp import web

import kvmesh
from benchmarks.report import Figure, publish
from kvmesh_api.addresses import split_address
from kvmesh_cli.local import LocalCluster

TARGET_MS = 3
REQUESTS = 300
CALLERS = 32
_READY = "the engine is ready"


def main() -> None:
    with LocalCluster() as cluster:
        controller = cluster.controller()
        node = cluster.node("--transport", "tcp", controllers=[controller])
        engines = [cluster.free_address() for _ in range(2)]
        for address in engines:
            command = [sys.executable, "-m", "benchmarks.gateway", address, node.socket]
            cluster.run(f"engine-{address}", command, _READY)
        gateway = cluster.gateway(controllers=[controller])
        while _post(http.client.HTTPConnection(gateway.address), "/v1/completions", _body([1])) is None:
            time.sleep(0.1)
        publish("gateway", list(_figures(gateway.address, engines[0])))


def _figures(gateway: str, engine: str) -> Iterator[Figure]:
    through, direct = http.client.HTTPConnection(gateway), http.client.HTTPConnection(engine)
    for tokens in (100, 2048, 8192, 32768):
        body = _body("word " * tokens)
        calls = [(through, "/v1/completions"), (direct, "/v1/completions"), (direct, "/tokenize")]
        rounds = [[_post(connection, path, body) for connection, path in calls] for _ in range(REQUESTS)]
        proxied, plain, tokenizing = map(statistics.median, zip(*rounds, strict=True))
        added = proxied - plain - tokenizing
        yield Figure(f"Added at p50, {tokens:,} tokens", added, "ms", target=TARGET_MS, lower_is_better=True)
    yield Figure(f"Requests of 2,048 tokens, {CALLERS} callers", uvloop.run(_throughput(gateway)), "a second")


async def _throughput(gateway: str) -> float:
    body, each = _body("word " * 2048), 50
    async with aiohttp.ClientSession(raise_for_status=True) as session:

        async def call() -> None:
            for _ in range(each):
                async with session.post(f"http://{gateway}/v1/completions", data=body) as response:
                    await response.read()

        started = time.perf_counter()
        await asyncio.gather(*(call() for _ in range(CALLERS)))
    return CALLERS * each / (time.perf_counter() - started)


def _body(prompt: object) -> bytes:
    return json.dumps({"model": "m", "prompt": prompt}).encode()


def _post(connection: http.client.HTTPConnection, path: str, body: bytes) -> float | None:
    """Milliseconds, or None if it failed."""
    started = time.perf_counter()
    connection.request("POST", path, body)
    response = connection.getresponse()
    response.read()
    return (time.perf_counter() - started) * 1e3 if response.status == 200 else None


def _engine(address: str, socket: str) -> None:
    """Its tokenizer's answers are made beforehand, so reading them counts against the gateway."""
    answers: dict[int, str] = {}

    async def tokenize(request: web.Request) -> web.Response:
        words = len((await request.json())["prompt"]) // len("word ")
        if words not in answers:
            tokens = np.random.default_rng(0).integers(128_000, size=words).tolist()
            cache.store(tokens, range(len(pages))).result()
            answers[words] = json.dumps({"tokens": tokens}, separators=(",", ":"))
        return web.json_response(text=answers[words])

    async def complete(request: web.Request) -> web.Response:
        await request.json()
        return web.json_response({"choices": [{"text": "word"}]})

    pages = np.zeros((2048, 16), np.int32)
    engine = kvmesh.Engine(f"engine-{os.getpid()}", url=f"http://{address}")
    cache = kvmesh.connect(socket).register([pages], model="m", weights="w", block_tokens=16, engine=engine)
    application = web.Application()
    application.add_routes([web.post("/tokenize", tokenize), web.post("/v1/completions", complete)])
    host, port = split_address(address)
    web.run_app(
        application, host=host, port=port, loop=uvloop.new_event_loop(), print=lambda _: print(_READY, flush=True)
    )


if __name__ == "__main__":
    _engine(*sys.argv[1:]) if sys.argv[1:] else main()
