"""A node's stream to one of the controllers, and its questions to them."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar

import grpc

from kvmesh_api.channels import Dialer, check_dialable
from kvmesh_api.errors import Error, InvalidRequest, Unavailable, from_rpc
from kvmesh_api.keys import model_digest
from kvmesh_api.limits import PROTOCOL
from kvmesh_api.reports import HEARTBEAT_S, MAX_DESCRIPTION_BYTES, MAX_ENTRY_IDS
from kvmesh_api.v1.controller_pb2 import Holding, Join, LocateRequest, ReportRequest, ReportResponse
from kvmesh_api.v1.controller_pb2_grpc import ControllerServiceStub
from kvmesh_api.v1.model_pb2 import EngineStatus, Model
from kvmesh_api.v1.records_pb2 import Engines, Models
from kvmesh_node.membership.journal import Contents, Journal
from kvmesh_serving.tasks import Tasks

__all__ = ["Contents", "Reporter"]

log = logging.getLogger(__name__)

_GATHER_S = 0.02
"""The least time between small requests, so that a busy node sends fewer and fuller ones."""
_REPLY_DEADLINE_S = 6.0
"""Only a backstop. Keepalive notices a frozen replica sooner, and does not mistake a busy one for it."""
_MAX_RETRY_S = 1.0

_Stream: TypeAlias = "grpc.aio.StreamStreamCall[ReportRequest, ReportResponse]"
_Item = TypeVar("_Item", Model, EngineStatus)


class Reporter:
    """Keeps the cluster's picture of this node true, through any one replica, and moves on when that fails."""

    def __init__(
        self, controllers: Sequence[str], tls: Path | None, *, node: str, address: str, boot_id: str, contents: Contents
    ) -> None:
        check_dialable(controllers, tls)
        self.connected = False
        # A dialer each, because a replica that answers may still be of no use: it may have lost etcd.
        shuffled = random.sample(controllers, len(controllers))
        self._replicas = [(one, Dialer([one], tls, "controller")) for one in shuffled]
        self._asked_replica = 0
        self._identity = Join(protocol=PROTOCOL, node=node, address=address, boot_id=boot_id, first=True)
        self._contents = contents
        self._journal = Journal(contents)
        self._wake = asyncio.Event()
        self._leaving = False
        self._description_due = self._load_due = False
        self._load_sent_at = 0.0
        self._sent = ReportRequest()
        self._complaint = ""
        self._tasks = Tasks()
        self._reporting: asyncio.Task[None] | None = None

    @property
    def backlog(self) -> int:
        """Roughly, the keys that have yet to be sent."""
        return self._journal.backlog

    def start(self) -> None:
        self._reporting = self._tasks.spawn(self._keep_reporting())

    def changed(self, key: bytes) -> None:
        """That key's tier may have changed."""
        self._journal.changed(key)
        self._wake.set()

    def describe(self, urgent: bool) -> None:
        """Engines or namespaces have changed. If only load has, it is not urgent, and is sent once a second."""
        if urgent:
            self._description_due = True
            self._wake.set()
        else:
            self._load_due = True

    async def locate(self, namespaces: Sequence[bytes], hashes: bytes, timeout_s: float) -> list[Holding]:
        """A few other holders of each chunk. Nothing if the call fails, and at once if no replica is connected."""
        for step in range(len(self._replicas)):
            index = (self._asked_replica + step) % len(self._replicas)
            channel = self._replicas[index][1].channel()
            if channel.get_state(try_to_connect=True) is grpc.ChannelConnectivity.READY:
                break
        else:
            return []
        request = LocateRequest(namespaces=namespaces, hashes=hashes, node=self._identity.node)
        try:
            return list((await ControllerServiceStub(channel).Locate(request, timeout=timeout_s)).holdings)
        except grpc.RpcError:
            self._asked_replica = index + 1
            return []

    async def leave(self, deadline_s: float) -> None:
        """Have the cluster forget this node now. If that takes too long, its lease will run out instead."""
        self._leaving = True
        self._wake.set()
        if self._reporting and self.connected:
            await asyncio.wait([self._reporting], timeout=deadline_s)
        await self._tasks.cancel()
        replicas, self._replicas = self._replicas, []
        await asyncio.gather(*(dialer.close() for _, dialer in replicas))

    async def _keep_reporting(self) -> None:
        failures = 0
        while not self._leaving:
            address, dialer = self._replicas[self._identity.epoch % len(self._replicas)]
            self._identity.epoch += 1
            try:
                await self._report(address, dialer)
            except Error as error:
                failures = 0 if self.connected else failures + 1
                self._complain(address, error)
            finally:
                self.connected = False
            if not self._leaving:
                rounds = min(failures // len(self._replicas), 8)
                await asyncio.sleep(random.uniform(0.5, 1) * min(0.05 * 2**rounds, _MAX_RETRY_S))

    async def _report(self, address: str, dialer: Dialer) -> None:
        stream = ControllerServiceStub(dialer.channel()).Report()
        try:
            await self._join(stream)
            log.info("joined the cluster through %s", address)
            while not self._leaving:
                if self._journal.overflowed:
                    raise Unavailable("changes came faster than they could be reported; starting again")
                await self._send_news(stream)
            await _exchange(stream, ReportRequest(leave=True))
        finally:
            stream.cancel()

    async def _join(self, stream: _Stream) -> None:
        request = ReportRequest(join=self._identity)
        if position := self._journal.position:
            request.join.resume.CopyFrom(position)
        response = await _exchange(stream, request)
        self._journal.begin(self._identity.epoch, response.resumed)
        self._identity.first, self._complaint = False, ""
        self._sent, self._description_due = ReportRequest(), True
        self.connected = True
        for _, dialer in self._replicas:
            dialer.channel().get_state(try_to_connect=True)

    async def _send_news(self, stream: _Stream) -> None:
        """Send one request, and wait until the next is due."""
        self._wake.clear()
        request = ReportRequest(entry=(entry := self._journal.next_entry()))
        self._add_description(request)
        await _exchange(stream, request)
        if entry:
            self._journal.acknowledge(entry)
        if self._journal.backlog >= MAX_ENTRY_IDS:
            return
        await asyncio.sleep(_GATHER_S)
        if not self._journal.backlog:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._wake.wait()

    def _add_description(self, request: ReportRequest) -> None:
        if self._description_due:
            distinct = {space.model.SerializeToString(): space.model for space in self._contents.namespaces()}
            models = Models(models=_fitting(sorted(distinct.values(), key=model_digest)))
            if not self._sent.HasField("models") or models != self._sent.models:
                request.models.CopyFrom(models)
                self._sent.models.CopyFrom(models)
        if self._description_due or (self._load_due and time.monotonic() - self._load_sent_at >= HEARTBEAT_S):
            engines = Engines(engines=_fitting(self._contents.engines()))
            if not self._sent.HasField("engines") or engines != self._sent.engines:
                request.engines.CopyFrom(engines)
                self._sent.engines.CopyFrom(engines)
            self._description_due = self._load_due = False
            self._load_sent_at = time.monotonic()

    def _complain(self, address: str, error: Error) -> None:
        """One line for each kind of trouble, however long it lasts."""
        refused = isinstance(error, InvalidRequest)
        complaint = str(error) if refused else self._complaint or "unavailable"
        if complaint != self._complaint:
            self._complaint = complaint
            level = logging.ERROR if refused else logging.WARNING
            log.log(level, "cannot report to the controller at %s, and will keep trying: %r", address, str(error))


async def _exchange(stream: _Stream, request: ReportRequest) -> ReportResponse:
    try:
        async with asyncio.timeout(_REPLY_DEADLINE_S):
            # A stream that has ended refuses the write. The read then says why it ended.
            with contextlib.suppress(asyncio.InvalidStateError):
                await stream.write(request)
            response = await stream.read()
    except grpc.RpcError as error:
        raise from_rpc(error) from None
    except TimeoutError:
        raise Unavailable(f"no answer in {_REPLY_DEADLINE_S:.0f} s") from None
    except asyncio.CancelledError:
        # Closing a channel, as a renewed certificate does, cancels its calls and not their tasks.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise Unavailable("the channel was closed") from None
    if not isinstance(response, ReportResponse):
        raise Unavailable("the controller ended the stream")
    return response


def _fitting(items: Iterable[_Item]) -> list[_Item]:
    """As many as a description has room for."""
    kept, room_bytes = [], MAX_DESCRIPTION_BYTES
    for item in items:
        if (size_bytes := item.ByteSize() + 8) <= room_bytes:
            kept.append(item)
            room_bytes -= size_bytes
    return kept
