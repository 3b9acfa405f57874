"""Which engines to try for a request: the controller's choice, or the least loaded when it has none."""

import asyncio
import logging
import random
from typing import TYPE_CHECKING

import grpc

from kvmesh_api.channels import Dialer
from kvmesh_api.errors import NotFound, Unavailable
from kvmesh_api.v1.controller_pb2 import RankedEngine, RouteRequest, RouteResponse
from kvmesh_api.v1.controller_pb2_grpc import ControllerServiceStub
from kvmesh_api.v1.model_pb2 import BOTH, ROLE_UNSPECIFIED, Role
from kvmesh_gateway import metrics
from kvmesh_gateway.directory import Directory, Fleet, url_of
from kvmesh_gateway.engines import Engines

if TYPE_CHECKING:
    from kvmesh_api.v1.controller_pb2_grpc import ControllerServiceAsyncStub

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
_DEADLINE_S = 1.0
_REFRESH_S = 0.5


class Router:
    def __init__(self, controllers: Dialer, engines: Engines) -> None:
        self.directory = Directory()
        self.has_listed = asyncio.Event()
        self._controllers = controllers
        self._engines = engines
        self._stub: tuple[object, ControllerServiceAsyncStub] | None = None
        self._away = False
        self._refreshing: asyncio.Future[None] | None = None

    async def follow(self) -> None:
        """Keep the directory current. This also notices when a controller is back."""
        while True:
            await self._refresh()
            await asyncio.sleep(_REFRESH_S)

    async def resolve(self, model: str) -> tuple[str, Fleet]:
        """The served name that a request stands for, and its engines. It may give no name if there is only one."""
        if not model and len(names := self.directory.names()) == 1:
            model = names[0]
        if model not in self.directory.fleets and not self._away:
            await self._refresh()
        if fleet := self.directory.fleets.get(model):
            return model, fleet
        if not self.has_listed.is_set():
            raise Unavailable("the gateway has not reached a controller yet, so it knows no engine")
        raise NotFound(f"no engine serves the model {model!r}; /v1/models lists those of engines with an engine_url")

    def lightly_loaded(self, fleet: Fleet) -> RankedEngine:
        """The best of a few, which is quick in a fleet of any size."""
        engines = fleet.listed or fleet.unlisted
        return min(random.sample(engines, min(len(engines), MAX_ATTEMPTS)), key=self._cost)

    async def rank(self, request: RouteRequest, fleet: Fleet) -> list[RankedEngine]:
        """A few engines, best first. The controller counts the request against its own first choice."""
        request.limit = MAX_ATTEMPTS
        with metrics.STEP_SECONDS.labels("route").time():
            response = None if self._away else await self._route(request)
        ranked = [engine for engine in response.engines if url_of(engine)] if response else []
        metrics.ROUTES.labels("fallback" if not ranked else "prefix" if request.hashes else "load").inc()
        if len(ranked) < MAX_ATTEMPTS or any(map(self._failed_lately, ranked)):
            by_load = sorted(fleet.listed, key=self._cost) + sorted(fleet.unlisted, key=self._cost)
            ranked += [engine for engine in by_load if _plays(engine, request.role)]
        distinct: dict[str, RankedEngine] = {}
        for engine in sorted(ranked, key=self._failed_lately):
            distinct.setdefault(url_of(engine), engine)
        return list(distinct.values())[:MAX_ATTEMPTS]

    def _failed_lately(self, engine: RankedEngine) -> bool:
        return self._engines.failed_lately(url_of(engine))

    def _cost(self, engine: RankedEngine) -> tuple[bool, int, float]:
        return self._failed_lately(engine), self._engines.load(url_of(engine)), random.random()

    async def _refresh(self) -> None:
        """Callers share one call, so requests for unknown models cannot flood the controller."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.ensure_future(self._list())
        await asyncio.shield(self._refreshing)

    async def _list(self) -> None:
        if listing := await self._route(RouteRequest()):
            self.directory.update(listing.engines)
            self.has_listed.set()
            if self._away:
                log.info("A controller answers")
            self._away = False

    async def _route(self, request: RouteRequest) -> RouteResponse | None:
        try:
            return await self._controllers.call(lambda via: self._stub_on(via).Route(request, timeout=_DEADLINE_S))
        except grpc.aio.AioRpcError as error:
            about_request = error.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT)
            if not about_request and not self._away:
                log.warning("Routing by load, since no controller answers: %r", error.details())
                self._away = True
            return None

    def _stub_on(self, channel: grpc.aio.Channel) -> "ControllerServiceAsyncStub":
        if self._stub is None or self._stub[0] is not channel:
            self._stub = channel, ControllerServiceStub(channel)
        return self._stub[1]


def _plays(engine: RankedEngine, role: Role.ValueType) -> bool:
    return engine.status.engine.role in (role, BOTH, ROLE_UNSPECIFIED)
