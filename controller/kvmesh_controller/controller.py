"""Puts a controller replica together, and runs it."""

import asyncio

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import check_name
from kvmesh_api.v1 import admin_pb2, admin_pb2_grpc, controller_pb2, controller_pb2_grpc
from kvmesh_controller import metrics
from kvmesh_controller.admin import ClusterAdmin
from kvmesh_controller.config import ControllerConfig
from kvmesh_controller.node_calls import NodeCalls
from kvmesh_controller.racing import until_first
from kvmesh_controller.service import ControllerService
from kvmesh_controller.store.contract import Store
from kvmesh_controller.store.etcd import EtcdStore
from kvmesh_controller.store.memory import MemoryStore
from kvmesh_serving.server import Caller, Server

_CALLERS: dict[str, set[Caller]] = {"Report": {"node"}, "Locate": {"node", "admin"}, "Route": {"gateway", "admin"}}
_TICK_S = 0.25
_SWEEP_PAUSE_S = 0.001
_GRACE_S = 0.2
"""Short, since Report streams never end by themselves, and any replica can take them over."""


async def serve(config: ControllerConfig, stop: asyncio.Event) -> None:
    """Run until `stop` is set. Raises InvalidRequest for a bad configuration, or records of a newer format."""
    store, calls = _store(config), NodeCalls(config.tls)
    server = Server(config.tls, config.metrics)
    server.add(
        controller_pb2_grpc.add_ControllerServiceServicer_to_server,
        ControllerService(store, calls),
        controller_pb2.DESCRIPTOR.services_by_name["ControllerService"],
        _CALLERS,
    )
    server.add(
        admin_pb2_grpc.add_AdminServiceServicer_to_server,
        ClusterAdmin(store, calls),  # type: ignore[abstract]
        admin_pb2.DESCRIPTOR.services_by_name["AdminService"],
        {"admin", "controller"},
    )
    server.listen(config.listen)
    try:
        await server.start()
        await until_first(store.run(), _keep_house(server, store, calls), _sweep(store), _stop_on(stop, server))
    finally:
        await server.stop(0)
        await calls.close()


def _store(config: ControllerConfig) -> Store:
    if config.etcd:
        check_name("--etcd-prefix", config.etcd_prefix)
        return EtcdStore(config)
    if config.etcd_tls:
        raise InvalidRequest("--etcd-tls needs --etcd")
    return MemoryStore()


async def _stop_on(stop: asyncio.Event, server: Server) -> None:
    await stop.wait()
    await server.stop(_GRACE_S)


async def _keep_house(server: Server, store: Store, calls: NodeCalls) -> None:
    """A replica is ready once it has read the store, and stays so without it, since it answers from memory."""
    announced = False
    while True:
        metrics.LAG_SECONDS.set(store.lag_s)
        metrics.STORE_REACHABLE.set(store.reachable)
        if cluster := store.cluster:
            if not announced:
                server.set_ready(announced := True)
            metrics.NODES.set(len(cluster.nodes))
            metrics.ENGINES.set(len(cluster.engines))
            metrics.PLACEMENTS.set(len(cluster.placement))
        await calls.close_idle()
        await asyncio.sleep(_TICK_S if cluster else _TICK_S / 10)


async def _sweep(store: Store) -> None:
    while True:
        await asyncio.sleep(_TICK_S)
        for _ in store.cluster.placement.sweep() if store.cluster else ():
            await asyncio.sleep(_SWEEP_PAUSE_S)
