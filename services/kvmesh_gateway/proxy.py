"""One completion's way through the gateway: tokenize, route, perhaps prefill elsewhere, and relay the answer."""

from urllib.parse import quote

import aiohttp
from aiohttp import web

from kvmesh_api.errors import InvalidRequest, Unavailable
from kvmesh_api.hashes import hash_tokens
from kvmesh_api.v1.controller_pb2 import RankedEngine, RouteRequest
from kvmesh_api.v1.model_pb2 import DECODE, PREFILL
from kvmesh_gateway import metrics
from kvmesh_gateway.config import GatewayConfig
from kvmesh_gateway.directory import url_of
from kvmesh_gateway.engines import EngineFailed, Engines
from kvmesh_gateway.headers import Headers, for_caller, for_engine
from kvmesh_gateway.prompt import Json, Prompt
from kvmesh_gateway.router import Router
from kvmesh_gateway.tokenizing import tokens_of

ENGINE_HEADER = "X-KVMesh-Engine"


class Proxy:
    def __init__(self, config: GatewayConfig, router: Router, engines: Engines) -> None:
        self._config = config
        self._router = router
        self._engines = engines

    async def complete(self, request: web.Request, data: bytearray) -> web.StreamResponse:
        prompt = Prompt.parse(data, request.path.endswith("/chat/completions"), self._trusted_salt(request))
        headers = for_engine(request.headers, request.remote)
        model, fleet = await self._router.resolve(prompt.model)
        route = RouteRequest(model=model, media=prompt.has_media, role=DECODE)
        if not route.media:
            tokenizer = url_of(self._router.lightly_loaded(fleet))
            tokens = await tokens_of(prompt, len(data), self._engines, tokenizer, headers)
            prefix = hash_tokens(tokens, fleet.chunk_tokens, salt=prompt.salt, adapter=fleet.adapter)
            route.hashes, route.chunk_tokens, route.tenant = prefix.hashes, prefix.chunk_tokens, prefix.tenant
        decoders = await self._router.rank(route, fleet)
        if not decoders:
            raise Unavailable(f"every engine of {model!r} has the prefill role; switch one to decode or both")
        body = prompt.body
        if (fleet.has_prefiller or decoders[0].status.engine.role == DECODE) and not prompt.is_batch:
            route.role = PREFILL
            prefillers = await self._router.rank(route, fleet)
            body = body | await self._prefill(request.path, prompt, prefillers, decoders[0], headers)
        return await self._first_answer(request, decoders, body, headers)

    def _trusted_salt(self, request: web.Request) -> str | None:
        if not (name := self._config.salt_header):
            return None
        salts = request.headers.getall(name, [])
        if len(salts) != 1 or not salts[0]:
            raise InvalidRequest(f"the request must have one {name} header, with a value")
        return salts[0]

    async def _prefill(
        self, path: str, prompt: Prompt, prefillers: list[RankedEngine], decoder: RankedEngine, headers: Headers
    ) -> Json:
        """The fields that let the decoder load the prompt's KV. With none, it computes that itself."""
        body = prompt.for_prefill(decoder.address)
        for prefiller in prefillers:
            if not _divides_work(prefiller, decoder) or self._engines.failed_lately(url_of(prefiller)):
                continue
            try:
                with metrics.STEP_SECONDS.labels("prefill").time():
                    timeout_s = self._config.prefill_timeout_s
                    answer = await self._engines.ask(url_of(prefiller), path, body, headers, timeout_s)
            except EngineFailed:
                continue
            if isinstance(hand_off := answer.get("kv_transfer_params"), dict):
                metrics.HAND_OFFS.labels("ticket").inc()
                return {"kv_transfer_params": hand_off}
            break
        metrics.HAND_OFFS.labels("recomputed").inc()
        return {}

    async def _first_answer(
        self, request: web.Request, engines: list[RankedEngine], body: Json, headers: Headers
    ) -> web.StreamResponse:
        """Try the engines in turn, but none after a byte has gone to the caller."""
        for engine in engines:
            response = web.StreamResponse(headers={ENGINE_HEADER: quote(engine.status.engine.id, safe=":")})
            try:
                async with self._engines.post(url_of(engine), request.rel_url.raw_path_qs, body, headers) as answer:
                    return await _relay(answer, request, response)
            except EngineFailed:
                self._router.directory.forget(url_of(engine))
                if response.prepared:
                    return _break_off(request, response)
        raise web.HTTPBadGateway(text=f"no engine answered; {len(engines)} were tried")


def _divides_work(prefiller: RankedEngine, decoder: RankedEngine) -> bool:
    """Whether two engines can share KV, and have roles that ask for it."""
    first, second = prefiller.status, decoder.status
    wanted = first.engine.role == PREFILL or (second.engine.role == DECODE and first.engine.role != DECODE)
    return wanted and first.engine.id != second.engine.id and first.model == second.model


async def _relay(
    answer: aiohttp.ClientResponse, request: web.Request, response: web.StreamResponse
) -> web.StreamResponse:
    # An engine sends a stream's headers before it computes. Waiting for a first byte leaves room for a retry.
    data = await answer.content.readany()
    response.set_status(answer.status)
    response.headers.extend(for_caller(answer.headers))
    if answer.content.at_eof():
        return web.Response(body=data, status=answer.status, headers=response.headers)
    while data:
        try:
            await response.prepare(request)
            await response.write(data)
        except ConnectionError:
            break  # the caller has gone, which is not the engine's fault
        data = await answer.content.readany()
    return response


def _break_off(request: web.Request, response: web.StreamResponse) -> web.StreamResponse:
    """Close without the stream's end, so that the caller does not take half an answer for a whole one."""
    if request.transport:
        request.transport.close()
    return response
