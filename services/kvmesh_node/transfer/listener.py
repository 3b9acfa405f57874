"""The data port, where holders push chunks over TCP. Each connection has a thread."""

import asyncio
import logging
import socket
import ssl
import threading
from pathlib import Path

from kvmesh_api.addresses import is_loopback, join_address
from kvmesh_api.errors import Error, InvalidRequest
from kvmesh_node.transfer import frames
from kvmesh_node.transfer.landing import Landing, hang_up
from kvmesh_node.transfer.limits import MAX_INBOUND_CONNECTIONS, STALL_S
from kvmesh_serving.streams import ssl_context
from kvmesh_serving.tasks import Tasks

log = logging.getLogger(__name__)


class Listener:
    def __init__(self, host: str, port: int, tls: Path | None) -> None:
        if not tls and not is_loopback(host):
            raise InvalidRequest(f"the data port would be open on {host!r} without TLS; give --tls")
        self.landings: dict[bytes, Landing] = {}
        """The fetches that may be written to, by token."""
        self._tls = tls
        self._socket = _bind(host, port)
        self.port: int = self._socket.getsockname()[1]
        self._threads: dict[socket.socket, threading.Thread] = {}
        # In the order in which they make room for others.
        self._strangers: dict[socket.socket, None] = {}
        self._idle: dict[socket.socket, None] = {}
        self._tasks = Tasks()

    def start(self) -> None:
        self._tasks.spawn(self._accept())

    async def close(self) -> None:
        await self._tasks.cancel()
        self._socket.close()
        for connection, thread in self._threads.copy().items():
            hang_up(connection)
            await asyncio.to_thread(thread.join)

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                self._admit(connection)
            except (OSError, Error) as error:
                log.warning("The data port could not take a connection: %s", error)
                await asyncio.sleep(0.01)

    def _admit(self, connection: socket.socket) -> None:
        if len(self._threads) >= MAX_INBOUND_CONNECTIONS and not self._make_room():
            connection.close()
            return
        connection.settimeout(STALL_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            context = ssl_context(self._tls, server=True)
            connection = context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        self._strangers[connection] = None
        thread = threading.Thread(target=self._serve, args=[connection], name="kvmesh-receive", daemon=True)
        self._threads[connection] = thread
        thread.start()

    def _make_room(self) -> bool:
        for waiting in (self._strangers, self._idle):
            for connection in waiting.copy():
                waiting.pop(connection, None)
                hang_up(connection)
                return True
        return False

    def _serve(self, connection: socket.socket) -> None:
        try:
            if isinstance(connection, ssl.SSLSocket):
                connection.do_handshake()
                frames.expect_node(connection)
            self._strangers.pop(connection, None)
            connection.sendall(frames.GREETING)
            while True:
                self._receive_frame(connection)
        except (OSError, Error) as error:
            log.debug("A data connection ended: %s", error)
        finally:
            for table in (self._strangers, self._idle, self._threads):
                table.pop(connection, None)
            connection.close()

    def _receive_frame(self, connection: socket.socket) -> None:
        self._idle[connection] = None
        connection.settimeout(frames.IDLE_S)
        token, first, count = frames.HEADER.unpack(frames.receive(connection, frames.HEADER.size))
        connection.settimeout(STALL_S)
        self._idle.pop(connection, None)
        landing = self.landings.get(token)
        if landing is None:
            raise ConnectionError("a frame belongs to no open fetch")
        landing.receive(connection, first, count)
        connection.sendall(frames.ACKNOWLEDGEMENT)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=host == "::")
    except (OSError, OverflowError) as error:
        raise InvalidRequest(f"cannot open the data port {join_address(host, port)}: {error}") from None
    listener.setblocking(False)
    return listener
