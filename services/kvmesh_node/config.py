"""A node's settings."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kvmesh_api.addresses import is_loopback, split_address
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import check_name
from kvmesh_api.sockets import default_socket

_MIN_HOST_BYTES = 1 << 20
_WILDCARDS = ("0.0.0.0", "::", "")


@dataclass(frozen=True, kw_only=True)
class NodeConfig:
    socket: Path = field(default_factory=default_socket)
    socket_group: str | None = None
    name: str | None = None
    host_bytes: int = 8 << 30
    gpu_bytes: int = 0
    disks: tuple[Path, ...] = ()
    disk_bytes: int = 0
    policy: Literal["density", "lru"] = "density"
    tenant_quota_bytes: int = 0
    listen: str | None = None
    advertise: str | None = None
    controllers: tuple[str, ...] = ()
    transport: Literal["auto", "ucx", "tcp"] = "auto"
    fabric: str | None = None
    data_port: int = 0
    metrics: str | None = None
    tls: Path | None = None

    def __post_init__(self) -> None:
        if self.name is not None:
            check_name("--name", self.name, required=True)
        if self.host_bytes < _MIN_HOST_BYTES:
            raise InvalidRequest(f"--host-memory is {self.host_bytes} bytes; give at least 1MiB")
        if bool(self.disks) != bool(self.disk_bytes):
            raise InvalidRequest("--disk and --disk-size go together; give both or neither")
        if self.listen and split_address(self.listen)[0] in _WILDCARDS and not self.advertise:
            raise InvalidRequest(f"peers cannot dial --listen {self.listen}; add --advertise HOST:PORT")
        if self.advertise and split_address(self.advertise)[0] in _WILDCARDS:
            raise InvalidRequest(f"peers cannot dial --advertise {self.advertise}; give this machine's address")
        on_this_machine = all(is_loopback(split_address(address)[0]) for address in self.controllers)
        if not self.listen and (self.advertise or not on_this_machine):
            raise InvalidRequest("peers need a port to reach this node on; add --listen HOST:PORT")

    @property
    def peer_listener(self) -> str | None:
        """Where to listen for peers. A cluster on one machine needs no address of its own choosing."""
        return self.listen or ("127.0.0.1:0" if self.controllers else None)
