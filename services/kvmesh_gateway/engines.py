"""Calls to engines over HTTP, and what they show of each engine's load and health."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator

import aiohttp
import orjson
from yarl import URL

from kvmesh_api.errors import InvalidRequest, Unavailable
from kvmesh_gateway import metrics
from kvmesh_gateway.headers import Headers
from kvmesh_gateway.prompt import Json
from kvmesh_serving.tasks import Tasks

log = logging.getLogger(__name__)

_CONNECT_S = 2.0
_AVOID_S = 5.0
_PROBE_EVERY_S = 2.0
_SILENCE_S = 8.0


class EngineFailed(Unavailable):
    """An engine could not be reached, broke off, or stopped answering."""


class Engines:
    def __init__(self) -> None:
        self._http = aiohttp.ClientSession(
            # vLLM closes a connection after 5 idle seconds, and a request that races with that is lost.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "User-Agent"),
            auto_decompress=False,
        )
        self._calls: dict[str, set[asyncio.Timeout]] = {}
        self._avoided_until: dict[str, float] = {}
        self._tasks = Tasks()
        self._tasks.spawn(self._watch())

    def load(self, url: str) -> int:
        """This gateway's calls that the engine is working on."""
        return len(self._calls.get(url, ()))

    def failed_lately(self, url: str) -> bool:
        return self._avoided_until.get(url, 0.0) > time.monotonic()

    @contextlib.asynccontextmanager
    async def post(
        self, url: str, path: str, body: Json, headers: Headers, timeout_s: float | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving before the response's end closes the connection, and so cancels the request in the engine."""
        try:
            data = json.dumps(body, separators=(",", ":")).encode()
        except RecursionError:
            raise InvalidRequest("the body is nested too deeply") from None
        try:
            async with (
                self._watched(url, timeout_s),
                self._http.post(_join(url, path), data=data, headers=headers, allow_redirects=False) as response,
            ):
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            metrics.ENGINE_FAILURES.inc()
            log.warning("The engine at %r failed: %s", url, type(error).__name__)
            self._avoided_until[url] = time.monotonic() + _AVOID_S
            raise EngineFailed("the engine failed") from None

    async def ask(self, url: str, path: str, body: Json, headers: Headers, timeout_s: float) -> Json:
        """A call for the gateway's own use. The result is empty if the engine refused."""
        headers = headers.copy()
        headers.popall("Accept-Encoding", None)
        async with self.post(url, path, body, headers, timeout_s) as response:
            data = await response.read()
        with contextlib.suppress(ValueError):
            if response.status == 200 and isinstance(answer := orjson.loads(data), dict):
                return answer
        return {}

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._http.close()

    @contextlib.asynccontextmanager
    async def _watched(self, url: str, timeout_s: float | None) -> AsyncIterator[None]:
        async with asyncio.timeout(timeout_s) as call:
            calls = self._calls.setdefault(url, set())
            calls.add(call)
            try:
                yield
            finally:
                calls.remove(call)
                if not calls:
                    del self._calls[url]

    async def _watch(self) -> None:
        """An answer may rightly take an hour, so a frozen engine is told from a busy one by its /health."""
        while True:
            await asyncio.sleep(_PROBE_EVERY_S)
            self._avoided_until = {url: until for url, until in self._avoided_until.items() if self.failed_lately(url)}
            for url in self._calls:
                self._tasks.spawn(self._probe(url))

    async def _probe(self, url: str) -> None:
        try:
            async with self._http.get(
                _join(url, "/health"), timeout=aiohttp.ClientTimeout(_SILENCE_S), allow_redirects=False
            ):
                pass
        except TimeoutError:
            for call in self._calls.get(url, ()):
                if not call.expired():
                    call.reschedule(0)
        except aiohttp.ClientError:
            pass  # an engine that is shutting down refuses connections, but finishes its requests


def _join(url: str, path: str) -> URL:
    try:
        return URL(url.rstrip("/").removesuffix("/v1") + path, encoded=True)
    except ValueError:
        raise aiohttp.InvalidURL(url) from None
