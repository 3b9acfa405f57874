"""Starts etcd, controllers, nodes and gateways, and stops them all again."""

import errno
import os
import random
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypedDict, Unpack

from kvmesh_api.addresses import join_address
from kvmesh_api.errors import Unavailable
from kvmesh_cli.local.process import Process
from kvmesh_serving.server import READY

# Below the ports of outgoing connections, one of which could otherwise take a stopped server's port.
_PORTS = range(10_000, 32_000)


class Launch(TypedDict, total=False):
    """How to start a process."""

    env: Mapping[str, str]
    """Added to this process's own variables."""
    prefix: Sequence[str]
    """A command that execs the rest, such as `ip netns exec NAME`."""
    host: str
    """The address to listen on; 127.0.0.1 by default."""
    wait: bool
    """False returns before the process is ready; see `Process.wait_ready`."""


class LocalCluster:
    """Logs and etcd's data go in `directory`, or in a temporary one. With `tls`, a directory written by
    `kvmesh certs`, each server gets its role's certificate."""

    def __init__(self, directory: str | os.PathLike[str] | None = None, *, tls: Path | None = None) -> None:
        if directory:
            Path(directory).mkdir(parents=True, exist_ok=True)
        # Sockets always lie here, since their paths must be short.
        self._scratch = Path(tempfile.mkdtemp(prefix="kvmesh-"))
        self.directory = Path(directory or self._scratch)
        self.processes: list[Process] = []
        self._tls = tls
        self._claims: list[socket.socket] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self.processes:
            self.processes.pop().stop()
        while self._claims:
            self._claims.pop().close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def etcd(
        self, members: int = 1, *flags: object, tls: Path | None = None, **launch: Unpack[Launch]
    ) -> list[Process]:
        """With `tls`, a directory whose certificate names the host, clients must use mutual TLS."""
        if not (program := shutil.which("etcd")):
            raise Unavailable("etcd is not on PATH; install Debian's etcd-server or conda-forge's etcd")
        peers = {self._name("etcd", skip): f"http://{self.free_address()}" for skip in range(members)}
        shared = [*flags, "--initial-cluster", ",".join(f"{name}={url}" for name, url in peers.items())]
        if tls:
            shared += ["--client-cert-auth", "--trusted-ca-file", tls / "ca.crt"]
            shared += ["--cert-file", tls / "tls.crt", "--key-file", tls / "tls.key"]
        started, unawaited = [], launch | {"wait": False}
        for name, peer_url in peers.items():
            address = self.free_address(launch.get("host"))
            url = f"{'https' if tls else 'http'}://{address}"
            command = [program, "--name", name, "--data-dir", self.directory / name, *shared]
            command += ["--listen-client-urls", url, "--advertise-client-urls", url]
            command += ["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url]
            # No member is ready until most of them run.
            started.append(self.run(name, command, "ready to serve client requests", **unawaited))
            started[-1].address = address
        for member in started if launch.get("wait", True) else ():
            member.wait_ready()
        return started

    def controller(self, *flags: object, etcd: Iterable[Process | str] = (), **launch: Unpack[Launch]) -> Process:
        address = self.free_address(launch.get("host"))
        return self._server("controller", self._name("controller"), address, [*_list("--etcd", etcd), *flags], launch)

    def node(
        self,
        *flags: object,
        name: str | None = None,
        controllers: Iterable[Process | str] = (),
        host_memory: str = "256MiB",
        listen: bool | None = None,
        socket: Path | None = None,
        **launch: Unpack[Launch],
    ) -> Process:
        """By default it listens for peers if it has controllers."""
        name, joining = name or self._name("node"), _list("--controller", controllers)
        address = self.free_address(launch.get("host")) if (joining if listen is None else listen) else ""
        socket = socket or self._scratch / f"{len(self.processes)}.sock"
        own = ["--name", name, "--socket", socket, "--host-memory", host_memory, *joining, *flags]
        process = self._server("node", name, address, own, launch)
        process.socket = socket
        return process

    def gateway(self, *flags: object, controllers: Iterable[Process | str] = (), **launch: Unpack[Launch]) -> Process:
        own = [*_list("--controller", controllers), *flags]
        return self._server("gateway", self._name("gateway"), self.free_address(launch.get("host")), own, launch)

    def run(self, name: str, command: Iterable[object], ready_text: str, **launch: Unpack[Launch]) -> Process:
        """Start any command, and stop it with the rest."""
        # Settings meant for the user's own servers must not reach these.
        env = {key: value for key, value in os.environ.items() if not key.startswith(("KVMESH_", "ETCD_"))}
        words = [*launch.get("prefix", ()), *map(str, command)]
        log = self.directory / f"{name.replace('/', '-')[:200]}.log"
        process = Process(name, words, {**env, **launch.get("env", {})}, log, ready_text)
        process.start(wait=False)
        self.processes.append(process)
        if launch.get("wait", True):
            process.wait_ready()
        return process

    def free_address(self, host: str | None = None) -> str:
        """An address whose port is unused, and which no other LocalCluster will choose while this one lasts."""
        while True:
            port, claim = random.SystemRandom().choice(_PORTS), socket.socket(type=socket.SOCK_DGRAM)
            try:
                # The UDP port of the same number is the claim, and leaves the TCP port to the server.
                claim.bind(("127.0.0.1", port))
                with socket.socket() as trial:
                    trial.bind(("127.0.0.1", port))
            except OSError as error:
                claim.close()
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                self._claims.append(claim)
                return join_address(host or "127.0.0.1", port)

    def _server(self, role: str, name: str, address: str, flags: Sequence[object], launch: Launch) -> Process:
        metrics = self.free_address(launch.get("host"))
        command: list[object] = [sys.executable, "-m", "kvmesh_cli", role, "--metrics", metrics]
        command += ["--listen", address] if address else []
        command += ["--tls", self._tls / role] if self._tls else []
        process = self.run(name, [*command, *flags], READY, **launch)
        process.address, process.metrics = address, metrics
        process.admin_tls = self._tls / "admin" if self._tls else None
        return process

    def _name(self, role: str, skip: int = 0) -> str:
        return f"{role}-{sum(process.name.startswith(role) for process in self.processes) + skip + 1}"


def _list(flag: str, servers: Iterable[Process | str]) -> list[str]:
    addresses = ",".join(server if isinstance(server, str) else server.address for server in servers)
    return [flag, addresses] if addresses else []
