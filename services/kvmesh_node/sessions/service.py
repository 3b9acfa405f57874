"""CacheService: admits clients, and carries their calls and our replies."""

import asyncio
import logging
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import grpc

from kvmesh_api.batches import take_batch
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import MAX_CALLS, OLDEST_PROTOCOL, PROTOCOL, check_protocol
from kvmesh_api.sockets import companion_of
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_node.parts import Parts
from kvmesh_node.sessions.companion import Companion
from kvmesh_node.sessions.session import Session as ClientSession
from kvmesh_node.sessions.wire import Wire, serve_wire

log = logging.getLogger(__name__)

_Stream: TypeAlias = "grpc.aio.ServicerContext[pb.Calls, pb.Replies] | Wire"

_MAX_CLIENTS = 1024
_MAX_UNREAD_REPLIES = 1 << 14
_CALLS_IN_A_TURN = 32
_ACCEPT_PAUSE_S = 1.0


@dataclass
class _Client:
    companion: Companion
    session: ClientSession
    stream: "asyncio.Task[None] | None" = None


class CacheService:
    def __init__(self, parts: Parts) -> None:
        self.record_slots = False
        self._parts = parts
        self._clients: dict[bytes, _Client] = {}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)

    def __len__(self) -> int:
        return len(self._clients)

    def listen(self, path: Path) -> None:
        self._listener.bind(str(companion_of(path)))
        self._listener.listen(_MAX_CLIENTS)
        self._watch_listener()

    def notify_all(self) -> None:
        for client in self._clients.values():
            if client.stream and len(client.session.outbox) < _MAX_UNREAD_REPLIES:
                client.session.notify()

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        for client in self._clients.values():
            if client.stream:
                client.stream.cancel()

    async def Session(self, _: object, stream: _Stream) -> None:
        first = await stream.read()
        if not isinstance(first, pb.Calls) or not first.calls or not first.calls[0].HasField("ping"):
            raise InvalidRequest("a session starts with a Ping that has the companion socket's token")
        check_protocol("the client", first.calls[0].ping.protocol)
        client = self._clients.get(first.calls[0].ping.token)
        if not client or client.stream:
            raise InvalidRequest("the token is not that of a new companion connection; connect to that socket first")
        client.stream = asyncio.create_task(_converse(client.session, stream, first))
        try:
            await asyncio.wait([client.stream])
            if not client.stream.cancelled():
                client.stream.result()
        finally:
            client.stream.cancel()
            client.session.stop()
            client.companion.ask_to_leave()

    def _watch_listener(self) -> None:
        if self._listener.fileno() >= 0:
            asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # Out of descriptors. The listener stays readable, so watching it would spin.
            log.warning("cannot admit a client for now: %s", error)
            loop = asyncio.get_running_loop()
            loop.remove_reader(self._listener)
            loop.call_later(_ACCEPT_PAUSE_S, self._watch_listener)
            return
        if len(self._clients) >= _MAX_CLIENTS:
            connection.close()
            return
        connection.setblocking(False)
        token, session = secrets.token_bytes(16), ClientSession(self._parts, lambda: self.record_slots)
        client = self._clients[token] = _Client(Companion(connection), session)
        self._parts.tasks.spawn(self._accompany(token, client))

    async def _accompany(self, token: bytes, client: _Client) -> None:
        serving = None
        try:
            try:
                ours, theirs = socket.socketpair()
                serving = self._parts.tasks.spawn(serve_wire(ours, partial(self.Session, None)))
                with theirs:
                    self._greet(token, client.companion, theirs)
            except OSError:  # It has gone, or we are out of descriptors.
                return
            await client.companion.closed()
            if client.stream:
                client.stream.cancel()
            client.session.stop()
            if client.session.holds_any:
                await client.companion.copies_ended()
            client.session.release_holds()
        finally:
            if serving:
                serving.cancel()
            del self._clients[token]
            client.companion.close()

    def _greet(self, token: bytes, companion: Companion, wire: socket.socket) -> None:
        parts, tiers = self._parts, self._parts.tiers
        hello = pb.Hello(
            oldest_protocol=OLDEST_PROTOCOL,
            newest_protocol=PROTOCOL,
            token=token,
            node=parts.name,
            address=parts.address,
        )
        hello.arenas.add(size_bytes=tiers.arena.size_bytes, segment_bytes=tiers.host.segment_bytes)
        for gpu in tiers.gpus:
            hello.arenas.add(
                size_bytes=gpu.arena.size_bytes, segment_bytes=gpu.tier.segment_bytes, device=gpu.arena.device
            )
        companion.greet(hello, [tiers.arena.fd, *(gpu.arena.fd for gpu in tiers.gpus), wire.fileno()])


async def _converse(session: ClientSession, stream: _Stream, calls: object) -> None:
    session.notify()
    sender, steps = asyncio.create_task(_send_replies(session, stream)), 0
    try:
        while isinstance(calls, pb.Calls):
            if len(calls.calls) > MAX_CALLS or len(session.outbox) > _MAX_UNREAD_REPLIES:
                raise InvalidRequest(f"send at most {MAX_CALLS} calls in a message, and read the replies")
            for call in calls.calls or [pb.Call()]:  # An empty message counts towards the turn too.
                session.handle(call)
                if not (steps := (steps + 1) % _CALLS_IN_A_TURN):
                    await asyncio.sleep(0)  # A busy client must not starve the others.
            calls = await stream.read()
    finally:
        sender.cancel()


async def _send_replies(session: ClientSession, stream: _Stream) -> None:
    """Replies that pile up during a write go out together in the next."""
    with suppress(grpc.aio.BaseError, asyncio.InvalidStateError, ConnectionError):  # The reading side sees it too.
        while await session.has_mail.wait():
            session.has_mail.clear()
            while session.outbox:
                await stream.write(pb.Replies(replies=take_batch(session.outbox)))
