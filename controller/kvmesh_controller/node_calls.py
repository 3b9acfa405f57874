"""Calls from the controller to nodes' AdminService."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from kvmesh_api.channels import ANSWERED, Dialer
from kvmesh_api.errors import Error, InvalidRequest, from_rpc
from kvmesh_api.v1.admin_pb2 import HashedPrefix, PrefetchRequest
from kvmesh_api.v1.admin_pb2_grpc import AdminServiceStub
from kvmesh_controller import metrics
from kvmesh_controller.cluster import Node
from kvmesh_serving.tasks import Tasks

MAX_DEADLINE_S = 120.0

_MAX_FANNED_OUT = 64
_CALLERS_SHARE = 0.9
_TURN_SHARE = 0.8
"""Of the time that is left, so that silent nodes leave some for those that wait behind them."""
_MAX_PREFETCHES = 256
_PREFETCH_DEADLINE_S = 2.0


@dataclass(frozen=True, slots=True)
class Reply:
    """A node's response, or why there is none."""

    node: Node
    response: Any = None
    error: Error | None = None
    refused: bool = False
    """The node itself gave the error."""

    @property
    def error_text(self) -> str:
        return str(self.error or "")


class NodeCalls:
    """Keeps a channel to each node that was called lately."""

    def __init__(self, tls: Path | None) -> None:
        self._tls = tls
        self._dialers: dict[str, tuple[Dialer, float]] = {}
        self._slots = asyncio.Semaphore(_MAX_FANNED_OUT)
        self._prefetches = Tasks()

    async def fan_out(
        self, method: str, calls: Sequence[tuple[Node, Message]], each_s: float, caller_s: float | None
    ) -> list[Reply]:
        """A call has up to `each_s` from when its turn comes, and the replies are in before `caller_s` is over."""
        ends_at = time.monotonic() + (math.inf if caller_s is None else _CALLERS_SHARE * caller_s)

        async def in_turn(node: Node, request: Message) -> Reply:
            async with self._slots:
                share_s = _TURN_SHARE * (ends_at - time.monotonic())
                return await self._call(node, method, request, max(0, min(each_s, share_s, MAX_DEADLINE_S)))

        return await asyncio.gather(*(in_turn(node, request) for node, request in calls))

    def prefetch(self, node: Node, prefix: HashedPrefix) -> None:
        """Start a warm prefetch. It is only a head start, so under pressure it is dropped."""

        async def start() -> None:
            reply = await self._call(node, "Prefetch", PrefetchRequest(hashed=prefix), _PREFETCH_DEADLINE_S)
            metrics.PREFETCHES.labels("failed" if reply.error else "started").inc()

        if len(self._prefetches) < _MAX_PREFETCHES:
            self._prefetches.spawn(start())
        else:
            metrics.PREFETCHES.labels("dropped").inc()

    async def close_idle(self) -> None:
        """A channel that was last used longer ago than any call may take has none under way."""
        before = time.monotonic() - MAX_DEADLINE_S - 1
        idle = [address for address, (_, used_at) in self._dialers.items() if used_at < before]
        await asyncio.gather(*[self._dialers.pop(address)[0].close() for address in idle])

    async def close(self) -> None:
        await self._prefetches.cancel()
        await asyncio.gather(*(dialer.close() for dialer, _ in self._dialers.values()))

    async def _call(self, node: Node, method: str, request: Message, deadline_s: float) -> Reply:
        try:
            stub = AdminServiceStub(self._channel(node))
            return Reply(node, await getattr(stub, method)(request, timeout=deadline_s))
        except grpc.aio.AioRpcError as error:
            return Reply(node, error=from_rpc(error), refused=ANSWERED in (error.trailing_metadata() or ()))
        except Error as error:
            return Reply(node, error=error)

    def _channel(self, node: Node) -> grpc.aio.Channel:
        if not node.address:
            raise InvalidRequest("the node has no address; start it with --listen")
        known = self._dialers.get(node.address)
        dialer = known[0] if known else Dialer([node.address], self._tls, "node")
        self._dialers[node.address] = dialer, time.monotonic()
        return dialer.channel()
