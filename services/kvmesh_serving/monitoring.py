"""The plain HTTP port for scrapers and probes: /metrics, /healthz and /readyz.

It answers on the server's own loop, so collectors may read the loop's state, and a stuck loop fails its probes.
aiohttp would do the same, but importing it takes a fifth of the second in which a node must be ready.
"""

import asyncio
import contextlib
from http import HTTPStatus

from prometheus_client import disable_created_metrics, generate_latest

from kvmesh_api.addresses import join_address, split_address
from kvmesh_api.errors import InvalidRequest

_REQUEST_DEADLINE_S = 10.0
_MAX_CONNECTIONS = 64


class Monitoring:
    def __init__(self) -> None:
        self.ready = False
        self._server: asyncio.Server | None = None
        self._connections: dict[asyncio.StreamWriter, None] = {}

    async def start(self, address: str) -> str:
        """Returns the address that was bound."""
        host, port = split_address(address)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        try:
            self._server = await asyncio.start_server(self._answer, host, port)
        except (OSError, UnicodeError) as error:
            raise InvalidRequest(f"cannot serve metrics on {address} ({error}); give --metrics another port") from None
        return join_address(host, self._server.sockets[0].getsockname()[1])

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest goes, so that idle connections cannot shut out a liveness probe.
        if len(self._connections) >= _MAX_CONNECTIONS:
            oldest = next(iter(self._connections))
            del self._connections[oldest]
            oldest.transport.abort()
        self._connections[writer] = None
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
                async with asyncio.timeout(_REQUEST_DEADLINE_S):
                    writer.write(self._response(await reader.readuntil(b"\r\n\r\n")))
                    writer.close()
                    await writer.wait_closed()
        finally:
            self._connections.pop(writer, None)
            writer.transport.abort()

    def _response(self, request: bytes) -> bytes:
        method, _, rest = request.partition(b" ")
        status, body = self._page(rest.partition(b" ")[0].partition(b"?")[0])
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == b"HEAD" else body)

    def _page(self, path: bytes) -> tuple[HTTPStatus, bytes]:
        match path:
            case b"/metrics":
                return HTTPStatus.OK, generate_latest()
            case b"/readyz" if not self.ready:
                return HTTPStatus.SERVICE_UNAVAILABLE, b"not ready\n"
            case b"/healthz" | b"/readyz":
                return HTTPStatus.OK, b"ok\n"
        return HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n"
