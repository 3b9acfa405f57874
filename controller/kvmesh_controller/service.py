"""The handlers of ControllerService."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.reports import MEMBER_TTL_S
from kvmesh_api.v1 import controller_pb2 as pb
from kvmesh_controller import metrics
from kvmesh_controller.dispatch import Dispatcher
from kvmesh_controller.locating import Locator
from kvmesh_controller.node_calls import NodeCalls
from kvmesh_controller.session import Session
from kvmesh_controller.store.contract import Store, cluster_of


class ControllerService:
    def __init__(self, store: Store, calls: NodeCalls) -> None:
        self._store = store
        self._locator = Locator()
        self._dispatcher = Dispatcher(time.monotonic, calls.prefetch)

    async def Report(self, requests: AsyncIterator[pb.ReportRequest], context: Any) -> AsyncIterator[pb.ReportResponse]:
        session = await Session.open(self._store, await _join_of(requests))
        yield pb.ReportResponse(resumed=session.resumed)
        async for request in requests:
            await (session.leave() if request.leave else session.store(request))
            yield pb.ReportResponse()
            if request.leave:
                return

    async def Locate(self, request: pb.LocateRequest, context: Any) -> pb.LocateResponse:
        with metrics.LOCATE_SECONDS.time():
            return self._locator.locate(cluster_of(self._store), request)

    async def Route(self, request: pb.RouteRequest, context: Any) -> pb.RouteResponse:
        with metrics.ROUTE_SECONDS.time():
            return self._dispatcher.route(cluster_of(self._store), request)


async def _join_of(requests: AsyncIterator[pb.ReportRequest]) -> pb.Join:
    try:
        async with asyncio.timeout(MEMBER_TTL_S):
            first = await anext(requests, None)
    except TimeoutError:
        first = None
    if first is None or [field.name for field, _ in first.ListFields()] != ["join"]:
        raise InvalidRequest("a Report stream must start with a join, and nothing else in that request")
    return first.join
