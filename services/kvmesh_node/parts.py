"""The parts of a node, put together. Its services are thin layers over these."""

import secrets
import socket
import time

from kvmesh_api.addresses import split_address
from kvmesh_api.v1.model_pb2 import EngineStatus, Namespace
from kvmesh_node.config import NodeConfig
from kvmesh_node.membership.reporter import Reporter
from kvmesh_node.paths.hand_offs import HandOffs
from kvmesh_node.paths.loader import Loader
from kvmesh_node.paths.lookups import Lookups
from kvmesh_node.peers.directory import Directory
from kvmesh_node.peers.finder import Finder
from kvmesh_node.peers.sources import Sources
from kvmesh_node.sessions.engines import Engines
from kvmesh_node.tiers.tiers import Tiers
from kvmesh_node.transfer.exchange import Exchange
from kvmesh_serving.tasks import Tasks


class Parts:
    """`bound` is the address that the node listens on for peers, if it does."""

    def __init__(self, config: NodeConfig, bound: str | None) -> None:
        self.address = config.advertise or bound or ""
        self.name = config.name or socket.gethostname() + (f":{split_address(self.address)[1]}" if bound else "")
        self.boot_id = secrets.token_hex(8)
        self.started_at = time.monotonic()
        self.tasks = Tasks()
        self.reporter: Reporter | None = None
        if config.controllers:
            self.reporter = Reporter(
                config.controllers,
                config.tls,
                node=self.name,
                address=self.address,
                boot_id=self.boot_id,
                contents=_Contents(self),
            )
        self.tiers = Tiers(config, self.reporter.changed if self.reporter else lambda key: None, self._describe)
        self.engines = Engines(self._describe)
        self.exchange = self._exchange(config, bound) if bound else None
        self.peers = Directory(config.tls, self.exchange, self.tasks)
        self.sources = Sources()
        self.finder = Finder(self.name, self.reporter, self.peers, self.sources, self.tiers.catalog, self.tasks)
        self.loader = Loader(self.tiers, self.sources, self.tasks)
        self.lookups = Lookups(self.tiers, self.loader, self.finder, self.address)
        self.hand_offs = HandOffs(self.tiers)

    def _describe(self, urgent: bool = True) -> None:
        if self.reporter:
            self.reporter.describe(urgent)

    def _exchange(self, config: NodeConfig, bound: str) -> Exchange:
        return Exchange(
            self.name,
            self.tiers.arena,
            self.tiers.host,
            transport=config.transport,
            listen_host=split_address(bound)[0],
            advertise_host=split_address(self.address)[0],
            fabric=config.fabric,
            data_port=config.data_port,
            tls=config.tls,
            on_release=self.tiers.room_made,
        )


class _Contents:
    """What the node reports to the controller."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def tier_of(self, key: bytes) -> int:
        return self._parts.tiers.tier_of(key)

    def host_keys(self) -> list[bytes]:
        return [key for key, chunk in self._parts.tiers.host.chunks.items() if not chunk.transient]

    def disk_keys(self) -> list[bytes]:
        disk = self._parts.tiers.disk
        return [] if disk is None else disk.keys()

    def namespaces(self) -> list[Namespace]:
        return [space.namespace for space in self._parts.tiers.catalog]

    def engines(self) -> list[EngineStatus]:
        return self._parts.engines.statuses()
