"""Starting and stopping a gateway."""

import asyncio
import contextlib
import logging
import re

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvmesh_api.addresses import join_address, split_address
from kvmesh_api.channels import Dialer
from kvmesh_api.errors import InvalidRequest
from kvmesh_gateway.config import GatewayConfig
from kvmesh_gateway.endpoints import Endpoints
from kvmesh_gateway.engines import Engines
from kvmesh_gateway.proxy import Proxy
from kvmesh_gateway.router import Router
from kvmesh_serving.server import Server
from kvmesh_serving.tasks import Tasks

log = logging.getLogger(__name__)

_DRAIN_S = 25.0
"""How long requests may run on after a stop. Kubernetes allows 30 by default."""


async def serve(config: GatewayConfig, stop: asyncio.Event) -> None:
    _check(config)
    async with contextlib.AsyncExitStack() as stack:
        controllers = Dialer(config.controllers, config.tls, "controller")
        stack.push_async_callback(controllers.close)
        monitoring = Server(None, config.metrics)
        await monitoring.start()
        stack.push_async_callback(monitoring.stop, 0)
        engines, tasks = Engines(), Tasks()
        stack.push_async_callback(engines.close)
        stack.push_async_callback(tasks.cancel)

        router = Router(controllers, engines)
        tasks.spawn(router.follow())
        application = Endpoints(Proxy(config, router, engines), router).application()
        logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=_DRAIN_S)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await _listen(runner, config.listen)

        becoming_ready = tasks.spawn(_become_ready(router, monitoring))
        await stop.wait()
        becoming_ready.cancel()
        monitoring.set_ready(False)


def _check(config: GatewayConfig) -> None:
    if not config.controllers:
        raise InvalidRequest("a gateway needs --controller HOST:PORT")
    if config.salt_header is not None and not re.fullmatch(r"[\w.-]+", config.salt_header, re.ASCII):
        raise InvalidRequest(f"--salt-header is {config.salt_header!r}; give a header's name, such as X-Tenant")
    if not 0 < config.prefill_timeout_s < float("inf"):
        raise InvalidRequest(f"--prefill-timeout is {config.prefill_timeout_s}; give a positive number of seconds")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its bytes, which may hold a key or a salt. Its sender gets a 400."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


async def _listen(runner: web.AppRunner, address: str) -> None:
    host, port = split_address(address)
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"cannot listen on {address} ({error}); give --listen another address") from None
    log.info("listening on http://%s", join_address(host, runner.addresses[0][1]))


async def _become_ready(router: Router, monitoring: Server) -> None:
    """Once it has a list of engines, a gateway can serve with no controller."""
    await router.has_listed.wait()
    monitoring.set_ready(True)
