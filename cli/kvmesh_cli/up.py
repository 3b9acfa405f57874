"""`kvmesh up`."""

import contextlib
import shlex
import shutil
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from kvmesh_api.errors import Unavailable
from kvmesh_api.sockets import default_socket
from kvmesh_cli.flags import Transport, named_path, path_setting, size_setting
from kvmesh_cli.local import LocalCluster, Process
from kvmesh_cli.output import say, table

_VLLM_CONFIG = '{"kv_connector": "KVMeshConnector", "kv_connector_module_path": "kvmesh.vllm", "kv_role": "kv_both"}'


def up(
    nodes: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="How many nodes to run.")] = 2,
    host_memory: Annotated[int, size_setting("--host-memory", "Each node's host tier.", show_default="1GiB")] = 1 << 30,
    socket: Annotated[
        Path | None, path_setting("--socket", "PATH", "The first node's socket. Default: per user.")
    ] = None,
    transport: Transport = "auto",
    etcd: Annotated[bool | None, typer.Option(help="Keep placement in etcd. Default: if it is on PATH.")] = None,
    gateway: Annotated[bool, typer.Option("--gateway", help="Run a gateway too.")] = False,
    directory: Annotated[
        Path | None, typer.Option(metavar="DIR", parser=named_path, help="Keep the logs here.")
    ] = None,
) -> None:
    """Run a cluster on this machine, until Ctrl-C."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    sockets = [(socket or default_socket()).absolute(), *[None] * (nodes - 1)]
    with contextlib.suppress(KeyboardInterrupt), LocalCluster(directory) as cluster:
        members = cluster.etcd() if (shutil.which("etcd") if etcd is None else etcd) else []
        controller = cluster.controller(etcd=members)
        flags, size = ("--transport", transport), str(host_memory)
        started = [
            cluster.node(*flags, controllers=[controller], host_memory=size, socket=each, wait=False)
            for each in sockets
        ]
        proxies = [cluster.gateway(controllers=[controller])] if gateway else []
        for node in started:
            node.wait_ready()
        say(
            *_servers(cluster), *_advice(controller, started, proxies, "etcd" if members else "the controller's memory")
        )
        while not (dead := [each for each in cluster.processes if each.returncode is not None]):
            time.sleep(0.5)
        raise Unavailable(
            f"{dead[0].name} ended with status {dead[0].returncode}; it last said: {dead[0].last_words()}"
        )


def _servers(cluster: LocalCluster) -> list[str]:
    rows = [
        (each.name, str(each.pid), each.address, each.metrics and f"http://{each.metrics}/metrics", each.socket or "")
        for each in cluster.processes
    ]
    return [*table(("server", "pid", "address", "metrics", "socket"), rows), "", f"Logs are in {cluster.directory}."]


def _advice(controller: Process, nodes: Sequence[Process], gateways: Sequence[Process], store: str) -> Iterator[str]:
    yield f"Placement is kept in {store}."
    yield from ("", "Point an engine at a node:", f"  export KVMESH_SOCKET={shlex.quote(str(nodes[0].socket))}")
    yield f"  vllm serve MODEL --kv-transfer-config '{_VLLM_CONFIG}'"
    yield "  python -c 'import kvmesh; print(kvmesh.connect().attached)'"
    for gateway in gateways:
        yield from ("Send requests to:", f"  http://{gateway.address}/v1")
    yield from ("Watch the cluster:", f"  kvmesh status --controller {controller.address} --watch")
    yield from ("", "Press Ctrl-C to stop.")
