"""The node's end of a session's socket. It is read and written as a gRPC stream is."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from google.protobuf.message import DecodeError

from kvmesh_api.errors import InvalidRequest, code_of
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_api.wire import framed, take_message

_RECEIVE_BYTES = 1 << 16


class Wire:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._received = bytearray()

    async def read(self) -> pb.Calls | None:
        """None once the client has hung up."""
        while (message := take_message(self._received)) is None:
            if not (data := await self._reader.read(_RECEIVE_BYTES)):
                return None
            self._received += data
        try:
            return pb.Calls.FromString(message)
        except DecodeError as error:
            raise InvalidRequest(f"the message is malformed: {error}") from None

    async def write(self, replies: pb.Replies) -> None:
        if self._writer.is_closing():
            raise ConnectionError("the client has hung up")
        self._writer.write(framed(replies))
        await self._writer.drain()


async def serve_wire(connection: socket.socket, session: Callable[[Wire], Awaitable[None]]) -> None:
    """Run a session, and close the connection. If the session is refused, its last reply says why."""
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    wire = Wire(reader, writer)
    try:
        with suppress(ConnectionError):
            try:
                await session(wire)
            except InvalidRequest as error:
                failure = pb.Failure(code=code_of(error), message=str(error))
                await wire.write(pb.Replies(replies=[pb.Reply(failure=failure)]))
                writer.close()
                await writer.wait_closed()
    finally:
        writer.transport.abort()
