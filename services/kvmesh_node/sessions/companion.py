"""A client's companion connection. It carries the arenas, and its end proves that the client's copies have ended."""

import asyncio
import os
import select
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from kvmesh_api.sockets import GOODBYE
from kvmesh_api.v1.cache_pb2 import Hello


class Companion:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._process: int | None = None
        self._said_goodbye = False

    def greet(self, hello: Hello, fds: Sequence[int]) -> None:
        socket.send_fds(self._connection, [hello.SerializeToString()], fds)

    def ask_to_leave(self) -> None:
        """The client closes its side once its copies have finished."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    async def closed(self) -> None:
        """Wait for its end, or its process's: a child that C code has forked may still have the socket."""
        with suppress(ConnectionError, BlockingIOError):
            while True:
                await _readable(self._connection.fileno(), *([] if self._process is None else [self._process]))
                message, fds, _, _ = socket.recv_fds(self._connection, len(GOODBYE), 1)
                self._said_goodbye = message == GOODBYE
                for fd in fds:
                    self._forget_process()
                    self._process = fd
                if not message or self._said_goodbye:
                    return

    async def copies_ended(self) -> None:
        """A killed process may close its socket before its GPU has stopped copying, so wait for all of it to end."""
        if self._process is not None and not self._said_goodbye:
            await _readable(self._process)

    def close(self) -> None:
        self._connection.close()
        self._forget_process()

    def _forget_process(self) -> None:
        if self._process is not None:
            os.close(self._process)
            self._process = None


async def _readable(*fds: int) -> None:
    """Wait until one of them is."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    if not poll.poll(0):  # The loop cannot watch what is always ready, such as a plain file.
        with ExitStack() as watching:
            for fd in fds:
                loop.add_reader(fd, ready.set)
                watching.callback(loop.remove_reader, fd)
            await ready.wait()
