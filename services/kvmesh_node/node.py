"""A node's life: start, serve, and leave in good order."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack

from prometheus_client import REGISTRY

from kvmesh_api.limits import TRANSFER_DEADLINE_S
from kvmesh_api.sizes import format_size
from kvmesh_api.v1 import admin_pb2, admin_pb2_grpc, cache_pb2, cache_pb2_grpc, peer_pb2, peer_pb2_grpc
from kvmesh_node.admin.gauges import Gauges
from kvmesh_node.admin.service import AdminService
from kvmesh_node.config import NodeConfig
from kvmesh_node.parts import Parts
from kvmesh_node.peers.service import PeerService
from kvmesh_node.sessions.service import CacheService
from kvmesh_node.sessions.sockets import claimed_socket, restricted
from kvmesh_serving.server import Server

log = logging.getLogger(__name__)

_TICK_S = 0.25
_LEAVE_S = 2.0
_DISK_DRAIN_S = 20.0


async def serve(config: NodeConfig, stop: asyncio.Event) -> None:
    """Run a node until `stop` is set. What is pushed on the stack is undone in reverse, also if the start fails."""
    async with AsyncExitStack() as stack:
        stack.enter_context(claimed_socket(config.socket, config.socket_group))
        server = Server(config.tls, config.metrics)
        parts = Parts(config, server.listen(config.peer_listener) if config.peer_listener else None)
        await parts.tiers.open()
        if parts.tiers.disk is not None:
            stack.push_async_callback(parts.tiers.disk.close, _DISK_DRAIN_S)
        stack.push_async_callback(parts.tasks.cancel)
        stack.push_async_callback(parts.peers.close)
        if parts.exchange:
            stack.push_async_callback(parts.exchange.close, _LEAVE_S)
            await parts.exchange.start()

        sessions = CacheService(parts)
        _add_services(server, parts, sessions)
        with restricted(config.socket, config.socket_group):
            server.listen_unix(config.socket)
            sessions.listen(config.socket)
        stack.push_async_callback(server.stop, _TICK_S)
        stack.callback(sessions.close)
        REGISTRY.register(gauges := Gauges(parts, sessions))
        stack.callback(REGISTRY.unregister, gauges)
        await server.start()

        _start_background(parts, sessions)
        stack.push_async_callback(_leave, parts, server)
        log.info("node %r has %s of host memory", parts.name, format_size(parts.tiers.host.capacity_bytes))
        server.set_ready(True)
        await stop.wait()


def _add_services(server: Server, parts: Parts, sessions: CacheService) -> None:
    server.add(
        cache_pb2_grpc.add_CacheServiceServicer_to_server,
        sessions,
        cache_pb2.DESCRIPTOR.services_by_name["CacheService"],
        {"socket"},
    )
    server.add(
        admin_pb2_grpc.add_AdminServiceServicer_to_server,
        AdminService(parts, sessions),
        admin_pb2.DESCRIPTOR.services_by_name["AdminService"],
        {"socket", "admin", "controller"},
    )
    if parts.exchange:
        server.add(
            peer_pb2_grpc.add_PeerServiceServicer_to_server,
            PeerService(parts, parts.exchange),
            peer_pb2.DESCRIPTOR.services_by_name["PeerService"],
            {"node"},
        )


def _start_background(parts: Parts, sessions: CacheService) -> None:
    def announce(offset: int, length: int) -> None:
        if parts.exchange:
            parts.exchange.add_segment(offset, length)
        sessions.notify_all()

    parts.tasks.spawn(parts.tiers.grow(announce))
    parts.tasks.spawn(_keep_house(parts))
    for gpu in parts.tiers.gpus:
        parts.tasks.spawn(gpu.run())
    if parts.reporter:
        parts.reporter.start()


async def _keep_house(parts: Parts) -> None:
    while True:
        await asyncio.sleep(_TICK_S)
        if parts.tiers.leases.expire() + parts.tiers.pins.expire():
            parts.tiers.room_made()
        parts.finder.expire()
        parts.peers.remove_idle()


async def _leave(parts: Parts, server: Server) -> None:
    """Have the cluster send nothing new, and let the transfers that are under way finish."""
    server.set_ready(False)
    if parts.reporter:
        await parts.reporter.leave(_LEAVE_S)
    deadline = time.monotonic() + TRANSFER_DEADLINE_S
    while parts.tiers.budget.held_bytes and await parts.tiers.wait_for_room(deadline, TRANSFER_DEADLINE_S):
        pass
