"""A gRPC server that is closed by default, with reflection, health and metrics."""

import logging
import os
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvmesh_api.addresses import is_loopback, join_address, split_address
from kvmesh_api.channels import MESSAGE_OPTIONS, socket_target
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.tls import load_credentials
from kvmesh_serving.guard import Caller, Handler, guarded
from kvmesh_serving.monitoring import Monitoring
from kvmesh_serving.tasks import Tasks

__all__ = ["READY", "Caller", "Server"]

log = logging.getLogger(__name__)

READY = "ready to serve"
"""What a server logs when it becomes ready."""

_OPTIONS = [
    *MESSAGE_OPTIONS,
    # By default a second server on a port would take half of its connections.
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server_handshake_timeout_ms", 10_000),
]


class Server:
    """Make it on the loop that will run it; add services and listeners; then start it."""

    def __init__(self, tls: Path | None, metrics: str | None) -> None:
        self.metrics = metrics
        """After `start`, the address that was bound."""
        self._tls = tls
        if tls:
            load_credentials(tls)
        self._grpc = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._monitoring = Monitoring()
        self._services: list[str] = []
        self._listeners: list[str] = []
        self._tasks = Tasks()

    def add(
        self,
        add_servicer_to_server: Callable[[Any, Any], None],
        servicer: object,
        service: ServiceDescriptor,
        allow: Mapping[str, Set[Caller]] | Set[Caller],
    ) -> None:
        """Serve a service to the callers in `allow`. A method that a mapping leaves out is closed to all."""
        add_servicer_to_server(servicer, found := _Handlers())
        handlers = {
            name: guarded(name, handler, allow.get(name, set()) if isinstance(allow, Mapping) else allow)
            for name, handler in found.by_name.items()
        }
        self._grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
        self._services.append(service.full_name)

    def listen(self, address: str) -> str:
        """Returns the address that was bound, which differs if the port was 0."""
        host, _ = split_address(address)
        if not self._tls and not is_loopback(host):
            raise InvalidRequest(
                f"listening on {address}, which is not loopback, needs mutual TLS; give --tls DIR (see `kvmesh certs`)"
            )
        try:
            if self._tls:
                port = self._grpc.add_secure_port(address, _renewing_credentials(self._tls))
            else:
                port = self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise InvalidRequest(
                f"cannot listen on {address}: the port is taken, or the host is not this machine; choose another"
            ) from None
        self._listeners.append(join_address(host, port))
        return self._listeners[-1]

    def listen_unix(self, path: str | os.PathLike[str]) -> None:
        """This replaces any socket at `path`, so the caller must know that none is live."""
        try:
            self._grpc.add_insecure_port(socket_target(path))
        except RuntimeError:
            raise InvalidRequest(
                f"cannot listen on {str(path)!r}; choose a path of under 108 bytes in a directory that you can write"
            ) from None
        self._listeners.append(str(path))

    async def start(self) -> None:
        """Start answering. The server says that it is not ready until `set_ready`."""
        if self.metrics:
            self.metrics = await self._monitoring.start(self.metrics)
            log.info("metrics are at http://%s/metrics", self.metrics)
        await self._publish_health()
        if self._listeners:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
            names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
            reflection.enable_server_reflection(names, self._grpc)
            await self._grpc.start()
            log.info("listening on %s", " and ".join(self._listeners))

    def set_ready(self, ready: bool) -> None:
        if ready != self._monitoring.ready:
            self._monitoring.ready = ready
            self._tasks.spawn(self._publish_health())
            log.info(READY if ready else "not ready")

    async def stop(self, grace_s: float) -> None:
        """Refuse new calls, and cancel those that are still running after `grace_s`."""
        self._monitoring.ready = False
        await self._health.enter_graceful_shutdown()
        await self._grpc.stop(grace_s)
        await self._tasks.cancel()
        self._monitoring.close()

    async def _publish_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, states.SERVING if self._monitoring.ready else states.NOT_SERVING)


class _Handlers:
    """Stands in for a server, to collect what a generated `add_..._to_server` registers."""

    by_name: dict[str, Handler]

    def add_registered_method_handlers(self, _: str, by_name: dict[str, Handler]) -> None:
        self.by_name = by_name

    def add_generic_rpc_handlers(self, _: object) -> None:
        """The same handlers again, in another form."""


def _renewing_credentials(tls: Path) -> grpc.ServerCredentials:
    in_use = load_credentials(tls)

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(in_use.key, in_use.certificate)], in_use.ca)

    def before_each_handshake() -> Any:
        nonlocal in_use
        if (latest := load_credentials(tls)) is in_use:
            return None
        in_use = latest
        log.info("loaded the renewed certificate in %r", str(tls))
        return configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), before_each_handshake, True)
