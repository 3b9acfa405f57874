"""The gateway's HTTP endpoints, their limits, and errors in OpenAI's form."""

import asyncio
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from kvmesh_api.errors import Error, InvalidRequest, NotFound
from kvmesh_gateway import metrics
from kvmesh_gateway.prompt import Json
from kvmesh_gateway.proxy import Proxy
from kvmesh_gateway.router import Router

MAX_BODY_BYTES = 64 << 20
MAX_BUFFERED_BYTES = 1 << 30
MAX_REQUESTS = 10_000
_BODY_DEADLINE_S = 60.0
_STATUSES = {InvalidRequest: HTTPStatus.BAD_REQUEST, NotFound: HTTPStatus.NOT_FOUND}


class Endpoints:
    def __init__(self, proxy: Proxy, router: Router) -> None:
        self._proxy = proxy
        self._router = router
        self._requests = 0
        self._buffered_bytes = 0
        metrics.IN_FLIGHT.set_function(lambda: self._requests)

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_answer_errors])
        application.router.add_post("/v1/completions", self._complete)
        application.router.add_post("/v1/chat/completions", self._complete)
        application.router.add_get("/v1/models", self._models)
        application.router.add_get("/v1/models/{name:.+}", self._model)
        return application

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = bytearray()
        self._requests += 1
        try:
            await self._read(request, body)
            return await self._proxy.complete(request, body)
        finally:
            self._requests -= 1
            self._buffered_bytes -= len(body)

    async def _read(self, request: web.Request, body: bytearray) -> None:
        try:
            async with asyncio.timeout(_BODY_DEADLINE_S):
                while True:
                    self._check_limits(max(len(body), request.content_length or 0))
                    if not (data := await request.content.readany()):
                        return
                    body += data
                    self._buffered_bytes += len(data)
        except TimeoutError:
            raise web.HTTPRequestTimeout(text=f"the body took more than {_BODY_DEADLINE_S:g} s to arrive") from None
        except web.RequestPayloadError:
            raise InvalidRequest("the body is not encoded as its headers say") from None

    def _check_limits(self, body_bytes: int) -> None:
        if body_bytes > MAX_BODY_BYTES:
            message = f"the body is larger than the limit of {MAX_BODY_BYTES} bytes"
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, body_bytes, text=message)
        if self._requests > MAX_REQUESTS or self._buffered_bytes > MAX_BUFFERED_BYTES:
            raise web.HTTPServiceUnavailable(text="the gateway is full; try again later")

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(map(_describe, self._router.directory.names()))})

    async def _model(self, request: web.Request) -> web.Response:
        name, _ = await self._router.resolve(request.match_info["name"])
        return web.json_response(_describe(name))


def _describe(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "kvmesh"}


@web.middleware
async def _answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        response = await handler(request)
    except Error as error:
        response = _error(_STATUSES.get(type(error), HTTPStatus.SERVICE_UNAVAILABLE), str(error))
    except web.HTTPError as error:
        response = _error(HTTPStatus(error.status), error.text or error.reason)
    metrics.REQUESTS.labels(f"{response.status // 100}xx").inc()
    return response


def _error(status: HTTPStatus, message: str) -> web.Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": None, "code": status.name.lower()}
    return web.json_response({"error": error}, status=status)
