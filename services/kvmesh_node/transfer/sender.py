"""Pushing chunks to other nodes' data ports over TCP."""

import asyncio
import errno
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from kvmesh_api.addresses import is_loopback, split_address
from kvmesh_api.errors import Error, InvalidRequest, Unavailable
from kvmesh_api.v1.fetch_pb2 import TcpTarget
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.transfer import frames
from kvmesh_node.transfer.limits import MAX_OUTBOUND_CONNECTIONS, STALL_S
from kvmesh_node.transfer.pacing import unpace
from kvmesh_ops.arena import Arena
from kvmesh_serving.streams import ssl_context

_TLS_STEP_BYTES = 1 << 20
"""A socket's timeout covers a whole TLS write, so each is kept small."""


class _Idle(NamedTuple):
    address: str
    connection: socket.socket
    since: float


class Sender:
    def __init__(self, arena: Arena, tls: Path | None) -> None:
        self._arena = arena
        self._tls = tls
        self._threads = ThreadPoolExecutor(MAX_OUTBOUND_CONNECTIONS, "kvmesh-send")
        self._idle: list[_Idle] = []  # oldest first
        self._lock = threading.Lock()

    def check(self, target: TcpTarget) -> None:
        host, _ = split_address(target.address)
        if not self._tls and not is_loopback(host):
            raise InvalidRequest(f"the receiver is at {target.address!r}, but without --tls data stays on loopback")
        if len(target.token) != frames.TOKEN_BYTES:
            raise InvalidRequest(f"the token has {len(target.token)} bytes; give {frames.TOKEN_BYTES}")

    async def connect(self, address: str) -> None:
        await self._run(address, lambda: self._keep(address, self._dial(address)))

    async def write(self, target: TcpTarget, first: int, chunks: list[Chunk]) -> None:
        """Returns when the receiver has the chunks, which are at positions `first` onward in its fetch."""
        header = frames.HEADER.pack(target.token, first, len(chunks))
        extents = [extent for chunk in chunks for extent in chunk.extents]
        await self._run(target.address, lambda: self._write(target.address, header, extents))

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        while self._idle:
            self._idle.pop().connection.close()

    async def _run(self, address: str, job: Callable[[], None]) -> None:
        try:
            await asyncio.wrap_future(self._threads.submit(job))
        except (OSError, UnicodeError, Error) as error:
            raise Unavailable(f"cannot send to the data port {address!r}: {error}") from None

    def _write(self, address: str, header: bytes, extents: list[tuple[int, int]]) -> None:
        while connection := self._take(address):
            try:
                return self._send_frame(address, connection, header, extents)
            except (ConnectionError, ssl.SSLError):
                continue  # the receiver restarted, or closed the connection to make room
        self._send_frame(address, self._dial(address), header, extents)

    def _send_frame(
        self, address: str, connection: socket.socket, header: bytes, extents: list[tuple[int, int]]
    ) -> None:
        try:
            connection.sendall(header)
            (self._encrypt if self._tls else self._splice)(connection, extents)
            frames.expect(connection, frames.ACKNOWLEDGEMENT)
        except OSError:
            connection.close()
            raise
        self._keep(address, connection)

    def _splice(self, connection: socket.socket, extents: list[tuple[int, int]]) -> None:
        """Lend the arena's pages to the socket, with no copy. The acknowledgement ends the loan."""
        writable = select.poll()
        writable.register(connection, select.POLLOUT)
        for offset, length in extents:
            end = offset + length
            while offset < end:
                try:
                    offset += os.sendfile(connection.fileno(), self._arena.fd, offset, end - offset)
                except BlockingIOError:
                    if not writable.poll(STALL_S * 1000):
                        raise TimeoutError(errno.ETIMEDOUT, "timed out") from None

    def _encrypt(self, connection: socket.socket, extents: list[tuple[int, int]]) -> None:
        for view in self._arena.views(extents):
            for start in range(0, len(view), _TLS_STEP_BYTES):
                connection.sendall(view[start : start + _TLS_STEP_BYTES])

    def _dial(self, address: str) -> socket.socket:
        connection = socket.create_connection(split_address(address), STALL_S)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            unpace(connection)
            if self._tls:
                connection = ssl_context(self._tls, server=False).wrap_socket(connection)
                frames.expect_node(connection)
            frames.expect(connection, frames.GREETING)
        except BaseException:
            connection.close()
            raise
        return connection

    def _take(self, address: str) -> socket.socket | None:
        with self._lock:
            self._trim()
            for position in reversed(range(len(self._idle))):
                if self._idle[position].address == address:
                    return self._idle.pop(position).connection
        return None

    def _keep(self, address: str, connection: socket.socket) -> None:
        with self._lock:
            self._idle.append(_Idle(address, connection, time.monotonic()))
            self._trim()

    def _trim(self) -> None:
        expired = time.monotonic() - frames.IDLE_S
        while self._idle and (len(self._idle) > MAX_OUTBOUND_CONNECTIONS or self._idle[0].since < expired):
            self._idle.pop(0).connection.close()
