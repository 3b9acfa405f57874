"""A small OpenAI-style engine beside a real node. Its tokens are UTF-8 bytes, and its KV is a copy of them."""

import asyncio
import json
import threading
from types import SimpleNamespace

import numpy as np
from aiohttp import web

import kvmesh

_BLOCKS, _BLOCK_TOKENS = 256, 16


def tokenize(body):
    if "messages" in body:
        return list("".join(f"<{one['role']}>{one['content']}" for one in body["messages"]).encode())
    return list(body["prompt"].encode()) if isinstance(body["prompt"], str) else body["prompt"]


class HttpEngine:
    """`seen` has each completion request. `behave`, if set, is awaited first, and may return the response."""

    def __init__(self, node, name, model, role="both", adapters=None):
        self.name, self.seen, self.tokenized, self.behave = name, [], [], None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._thawed = threading.Event()
        self._runner = self._run(self._listen())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._pages = np.zeros((_BLOCKS, _BLOCK_TOKENS), np.int32)
        self._client = kvmesh.connect(node.socket, timeout=30)
        engine = kvmesh.Engine(name, role=role, url=self.url, adapters=adapters or {})
        self.cache = self._client.register(
            [self._pages], model=model, weights="w", block_tokens=_BLOCK_TOKENS, engine=engine
        )

    def die(self):
        """Stop answering HTTP, though the controller still lists it."""
        self._run(self._runner.cleanup())

    def freeze(self):
        self._loop.call_soon_threadsafe(self._thawed.wait)

    def close(self):
        self._thawed.set()
        self.die()
        self._client.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self):
        application = web.Application()
        application.router.add_post("/tokenize", self._tokenize)
        application.router.add_post("/v1/completions", self._complete)
        application.router.add_post("/v1/chat/completions", self._complete)
        runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    async def _tokenize(self, request):
        self.tokenized.append(await request.json())
        return web.json_response({"tokens": tokenize(self.tokenized[-1])})

    async def _complete(self, request):
        body = await request.json()
        self.seen.append(SimpleNamespace(body=body, headers=request.headers, path=request.raw_path))
        if self.behave and (response := await self.behave(request)) is not None:
            return response
        answer = await asyncio.to_thread(self._compute, body)
        if not body.get("stream"):
            return web.json_response(answer)
        return web.Response(text=f"data: {json.dumps(answer)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    def _compute(self, body):
        """The text is the prompt, as read back from the KV."""
        tokens, blocks, salt = tokenize(body), range(_BLOCKS), body.get("cache_salt", "")
        hand_off, kv = body.get("kv_transfer_params", {}), self._pages.reshape(-1)
        kv[:] = 0
        if hand_off.get("do_remote_prefill"):
            cached = self.cache.pull(hand_off["kvmesh_ticket"], tokens, blocks, salt=salt).result()
        else:
            with self.cache.lookup(tokens, salt=salt) as hit:
                cached = self.cache.retrieve(hit, blocks).result()
        kv[cached : len(tokens)] = tokens[cached:]
        text = bytes(kv[: len(tokens)].tolist()).decode()
        answer = {
            "choices": [{"index": 0, "text": text}],
            "usage": {"prompt_tokens_details": {"cached_tokens": cached}},
        }
        if hand_off.get("do_remote_decode"):
            ticket = self.cache.publish(tokens, blocks, salt=salt, destination=hand_off["kvmesh_destination"]).result()
            return answer | {"kv_transfer_params": {"do_remote_prefill": True, "kvmesh_ticket": ticket}}
        self.cache.store(tokens, blocks, salt=salt).result()
        return answer
