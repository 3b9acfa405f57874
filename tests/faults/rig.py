"""Three nodes, two controllers and etcd, each in a network namespace, under mutual TLS; and client processes."""

import contextlib
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Client
from pathlib import Path

from faults import engine, workload
from faults.network import INTERFACE, Network, mount_tmpfs, unmount
from faults.worker import Violation
from kvmesh_cli.certs import issue_all
from kvmesh_cli.local import LocalCluster

TRANSPORTS = ("ucx", "ucx", "tcp")
"""One for each node. The last node's peers have to use TCP with it."""
_STARTED_AT_ONCE = 3


class Engine:
    """The runner's end of a client process."""

    def __init__(self, process, node, control):
        self.process, self.node, self.name = process, node, process.name
        self.counts = Counter()
        self.freezes = []
        """When it was stopped on purpose. Its deadlines stand still meanwhile."""
        self._control, self._read_bytes = control, 0

    def ask(self, *command, timeout_s=20):
        with Client(self._control) as connection:
            connection.send(command)
            if not connection.poll(timeout_s):
                raise Violation(f"{self.name} is stuck: no answer to {command[0]} in {timeout_s} s")
            return connection.recv()

    def events(self):
        """What it has reported since the last call."""
        with self.process.log.open("rb") as log:
            log.seek(self._read_bytes)
            text = log.read().rpartition(b"\n")[0]
        self._read_bytes += len(text)
        return [json.loads(line) for line in text.splitlines() if line.startswith(b"{")]


class Rig:
    """`plant` names a bug that the servers are to have."""

    def __init__(self, directory, host_bytes, disk_bytes, plant=None):
        self.directory, self.engines, self.disks, self.started = directory, [], {}, time.monotonic()
        self.capacity_bytes = len(TRANSPORTS) * (host_bytes + disk_bytes)
        self.network, self.tls = Network(), Path("/run/tls")
        issue_all(self.tls, etcd_hosts=[(etcd_place := self.network.add("etcd-1"))["host"]])
        self.cluster = LocalCluster(directory, tls=self.tls)
        self._sizes, self._plant, self._etcd_place = (host_bytes, disk_bytes), plant, etcd_place

    def start(self):
        # In memory, so that a busy disk does not pass for a fault.
        self.etcd_data = self.directory / "etcd-1"
        mount_tmpfs(self.etcd_data, 1 << 30)
        (self.etcd,) = self.cluster.etcd(1, tls=self.tls / "etcd/server", **self._etcd_place)
        self.etcds = [self.etcd]
        self.controllers = [
            self.cluster.controller(
                "--etcd-tls", self.tls / "etcd/client", etcd=[self.etcd], **self._place(f"controller-{number}")
            )
            for number in (1, 2)
        ]
        self.nodes = [self._node(f"node-{number}", transport) for number, transport in enumerate(TRANSPORTS, 1)]
        self.servers = [*self.nodes, *self.controllers, self.etcd]
        for server in self.servers:
            server.wait_ready()

    def add_engines(self, count, *, seed, working_set_bytes, name="client", first_node=0, **settings):
        """They go to the nodes in turn."""
        shared = {"threads": 1, "pause_s": 0.0, "greedy": False, "new_documents_per_s": 1, "epoch": self.started}
        shared |= {"documents": workload.documents_filling(working_set_bytes), **settings}
        shared |= {"destinations": [node.address for node in self.nodes]}
        added = []
        for number in range(count):
            node, title = self.nodes[(first_node + number) % len(self.nodes)], f"{name}-{number + 1}"
            own = {"socket": str(node.socket), "control": f"/run/{title}", "seed": f"{seed} {title}"}
            command = [sys.executable, "-m", "faults.engine", json.dumps(shared | own)]
            added.append(Engine(self.cluster.run(title, command, engine.READY, wait=False), node, own["control"]))
            if len(added) % _STARTED_AT_ONCE == 0 or len(added) == count:
                for one in added[-_STARTED_AT_ONCE:]:
                    one.process.wait_ready()
        self.engines += added
        return added

    def remove(self, engine):
        engine.process.kill()
        self.engines.remove(engine)
        self.cluster.processes.remove(engine.process)

    def _place(self, name):
        place = self.network.add(name)
        launcher = [sys.executable, "-m", "faults.plants", self._plant] if self._plant else []
        return {**place, "prefix": [*place["prefix"], *launcher], "wait": False}

    def _node(self, name, transport):
        host_bytes, disk_bytes = self._sizes
        mount_tmpfs(disk := self.directory / f"{name}-disk", 2 * disk_bytes)
        self.disks[name] = disk
        flags = ["--disk", disk / "cache", "--disk-size", disk_bytes, "--transport", transport]
        flags += ["--fabric", INTERFACE] * (transport == "ucx")
        return self.cluster.node(
            *flags, name=name, controllers=self.controllers, host_memory=str(host_bytes), **self._place(name)
        )


@contextlib.contextmanager
def running(logs, **options):
    """With no `logs` directory, the logs go in a temporary one, and stay only if something fails."""
    directory = Path(logs or tempfile.mkdtemp(prefix="kvmesh-faults-")).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    if any(directory.iterdir()):
        sys.exit(f"{directory} is not empty")
    rig = Rig(directory, **options)
    try:
        rig.start()
        yield rig
    finally:
        for process in rig.cluster.processes:
            process.kill()
        rig.cluster.close()
        for mounted in (rig.etcd_data, *rig.disks.values()):
            unmount(mounted)
    if not logs:
        shutil.rmtree(directory)
