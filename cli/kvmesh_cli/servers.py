"""`kvmesh node`, `controller` and `gateway`: from flags to a running server."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Literal, TypeAlias, TypeVar

from kvmesh_api.addresses import join_address, parse_addresses, split_address
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.sockets import default_socket
from kvmesh_cli.flags import Tls, Transport, checked, path_setting, setting, size_setting
from kvmesh_serving.logs import LogFormat
from kvmesh_serving.process import run

_Config = TypeVar("_Config")
_address = checked(lambda text: join_address(*split_address(text)))
_addresses = checked(lambda text: ",".join(parse_addresses(text)))

Metrics: TypeAlias = Annotated[
    str | None, setting("--metrics", "HOST:PORT", "Serve /metrics, /healthz and /readyz over HTTP.", parser=_address)
]
Logs: TypeAlias = Annotated[LogFormat, setting("--log-format", None, "Log lines of text, or JSON objects.")]
Controllers: TypeAlias = Annotated[
    str, setting("--controller", "HOST:PORT,...", "The cluster's controllers.", parser=_addresses, show_default=False)
]
# With `named_path` as its parser, the variable would be split at spaces instead of colons.
Disks: TypeAlias = Annotated[list[Path] | None, setting("--disk", "DIR", "A disk tier directory. Repeat to stripe.")]
HostMemory: TypeAlias = Annotated[
    int | None,
    size_setting("--host-memory", "The host tier's size. Default: a quarter of the memory limit, up to 8GiB."),
]


def node(
    socket: Annotated[
        Path | None, path_setting("--socket", "PATH", "Where engines connect. Default: per user.")
    ] = None,
    socket_group: Annotated[str | None, setting("--socket-group", "GROUP", "Let this group connect too.")] = None,
    name: Annotated[str | None, setting("--name", "NAME", "Unique in the cluster. Default: the host name.")] = None,
    host_memory: HostMemory = None,
    gpu_memory: Annotated[int, size_setting("--gpu-memory", "The GPU tier's size, on each visible GPU.")] = 0,
    disk: Disks = None,
    disk_size: Annotated[int, size_setting("--disk-size", "The disk tier's size, over all its directories.")] = 0,
    policy: Annotated[Literal["density", "lru"], setting("--policy", None, "How to choose what to evict.")] = "density",
    tenant_quota: Annotated[int, size_setting("--tenant-quota", "Host memory for each salt; 0 is no limit.")] = 0,
    listen: Annotated[str | None, setting("--listen", "HOST:PORT", "Accept peers here.", parser=_address)] = None,
    advertise: Annotated[
        str | None, setting("--advertise", "HOST:PORT", "Where peers dial. Default: --listen.", parser=_address)
    ] = None,
    controller: Controllers = "",
    transport: Transport = "auto",
    fabric: Annotated[
        str | None, setting("--fabric", "IFACE", "A trusted interface for UCX, which has no authentication.")
    ] = None,
    data_port: Annotated[
        int, setting("--data-port", "PORT", "The port that KV arrives on; 0 is any.", min=0, max=65535)
    ] = 0,
    metrics: Metrics = None,
    tls: Tls = None,
    log_format: Logs = "text",
) -> None:
    """Run this machine's cache server."""
    from kvmesh_node.config import NodeConfig
    from kvmesh_node.node import serve

    if Path() in (disk or ()):
        raise InvalidRequest("for --disk, the path is empty or a bare dot; name the directory")
    config = NodeConfig(
        socket=socket or default_socket(),
        socket_group=socket_group,
        name=name,
        host_bytes=default_host_bytes() if host_memory is None else host_memory,
        gpu_bytes=gpu_memory,
        disks=tuple(disk or ()),
        disk_bytes=disk_size,
        policy=policy,
        tenant_quota_bytes=tenant_quota,
        listen=listen,
        advertise=advertise,
        controllers=parse_addresses(controller),
        transport=transport,
        fabric=fabric,
        data_port=data_port,
        metrics=metrics,
        tls=tls,
    )
    _run(serve, config, log_format)


def controller(
    listen: Annotated[str, setting("--listen", "HOST:PORT", "Accept nodes and gateways here.", parser=_address)],
    etcd: Annotated[
        str,
        setting(
            "--etcd",
            "HOST:PORT,...",
            "etcd's members. Without them, run one controller only.",
            parser=_addresses,
            show_default=False,
        ),
    ] = "",
    etcd_tls: Annotated[Path | None, path_setting("--etcd-tls", "DIR", "Like --tls, for the link to etcd.")] = None,
    etcd_prefix: Annotated[str, setting("--etcd-prefix", "PREFIX", "What every key in etcd starts with.")] = "/kvmesh",
    metrics: Metrics = None,
    tls: Tls = None,
    log_format: Logs = "text",
) -> None:
    """Run a controller, which tracks where chunks lie."""
    from kvmesh_controller.config import ControllerConfig
    from kvmesh_controller.controller import serve

    config = ControllerConfig(
        listen=listen, etcd=parse_addresses(etcd), etcd_tls=etcd_tls, etcd_prefix=etcd_prefix, metrics=metrics, tls=tls
    )
    _run(serve, config, log_format)


def gateway(
    listen: Annotated[str, setting("--listen", "HOST:PORT", "Accept HTTP requests here.", parser=_address)],
    controller: Controllers,
    salt_header: Annotated[
        str | None, setting("--salt-header", "NAME", "Take each request's cache salt from this trusted header.")
    ] = None,
    prefill_timeout: Annotated[
        float, setting("--prefill-timeout", "SECONDS", "How long to wait for a prefill engine.")
    ] = 120,
    metrics: Metrics = None,
    tls: Tls = None,
    log_format: Logs = "text",
) -> None:
    """Run an OpenAI-compatible proxy that routes by what is cached."""
    from kvmesh_gateway.config import GatewayConfig
    from kvmesh_gateway.gateway import serve

    config = GatewayConfig(
        listen=listen,
        controllers=parse_addresses(controller),
        salt_header=salt_header,
        prefill_timeout_s=prefill_timeout,
        metrics=metrics,
        tls=tls,
    )
    _run(serve, config, log_format)


def default_host_bytes() -> int:
    from kvmesh_ops.memory_limit import memory_limit

    return min(8 << 30, memory_limit()[0] // 4 >> 20 << 20)


def _run(serve: Callable[[_Config, asyncio.Event], Awaitable[None]], config: _Config, log_format: LogFormat) -> None:
    run(lambda stop: serve(config, stop), log_format)
