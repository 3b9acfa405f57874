"""Whether a node may use UCX, on which devices, and with which settings."""

import importlib.util
import os
import socket
from pathlib import Path

from kvmesh_api.addresses import is_loopback
from kvmesh_api.errors import InvalidRequest

# A write through shared memory still lands after the receiver's agent is gone, so nothing could make it safe.
_SHARED_MEMORY = {"all", "sm", "shm", "mm", "posix", "sysv", "xpmem", "cma", "knem"}

_DEFAULTS = {
    # A silent host fails a connection in 7 s rather than 45.
    "UCX_TCP_CONN_NB": "y",
    "UCX_TCP_SYN_CNT": "2",
    # UCX would otherwise take SIGHUP for itself.
    "UCX_DEBUG_SIGNO": "0",
    # This module loads the system's libnl beside NIXL's own copy, and the process then crashes as it exits.
    "UCX_MODULES": "^efa",
}
_FIXED = {
    # These must match on both sides.
    "UCX_TCP_TX_SEG_SIZE": "1m",
    "UCX_TCP_RX_SEG_SIZE": "1m",
    "NIXL_TELEMETRY_ENABLE": "n",
}


def ucx_devices(transport: str, listen_host: str, fabric: str | None) -> list[str]:
    """The devices that UCX may bind. With none, the node uses TCP alone."""
    if transport not in ("auto", "ucx", "tcp"):
        raise InvalidRequest(f"--transport is {transport!r}; give auto, ucx or tcp")
    if transport == "tcp":
        return []
    if fabric:
        devices = [device for name in fabric.split(",") for device in _devices_of(name)]
    elif is_loopback(listen_host):
        devices = ["lo"]
    elif transport == "ucx":
        raise InvalidRequest(
            f"--transport ucx needs --fabric when listening on {listen_host!r}: "
            "UCX has no authentication, so name an interface that only nodes can reach"
        )
    else:
        return []
    if importlib.util.find_spec("nixl_cu12"):
        return devices
    if transport == "ucx":
        raise InvalidRequest("--transport ucx needs NIXL: pip install 'kvmesh[ucx]'")
    return []


def configure_ucx(devices: list[str]) -> None:
    """Set UCX up through the environment, which overrides every other way to do so."""
    os.environ.update({name: os.environ.get(name, value) for name, value in _DEFAULTS.items()})
    os.environ.update(_FIXED, UCX_NET_DEVICES=",".join(devices), UCX_TLS=safe_transports(os.environ.get("UCX_TLS", "")))
    for name in ("NIXL_ETCD_ENDPOINTS", "UCX_TCP_PORT_RANGE"):
        os.environ.pop(name, None)


def safe_transports(wanted: str) -> str:
    """An operator's UCX_TLS, without shared memory."""
    if wanted.startswith("^"):
        return f"{wanted},sm"
    return ",".join(name for name in wanted.split(",") if name.lstrip("\\") not in _SHARED_MEMORY) or "^sm"


def _devices_of(name: str) -> list[str]:
    """A network interface with the RDMA port behind it, or an RDMA port named as UCX names it (mlx5_0:1)."""
    adapter, _, port = name.partition(":")
    if port and Path("/sys/class/infiniband", adapter, "ports", port).is_dir():
        return [name]
    interfaces = [interface for _, interface in socket.if_nameindex()]
    if name not in interfaces:
        raise InvalidRequest(f"--fabric names {name!r}, but this machine's interfaces are {', '.join(interfaces)}")
    net = Path("/sys/class/net", name)
    adapters = net.glob("device/infiniband/*")
    return [name, *(f"{adapter.name}:{int((net / 'dev_port').read_text()) + 1}" for adapter in adapters)]
