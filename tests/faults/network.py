"""A private network: a bridge, and a network namespace with its own address for each server."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

INTERFACE = "eth0"
_INSIDE = "FAULTS_ISOLATED"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]


def isolate():
    """Start this program again in namespaces of its own. It needs no privileges, and they end with it."""
    if os.environ.get(_INSIDE):
        return
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        sys.exit(f"this needs user namespaces, or else root: {trial.stderr.strip()}")
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    os.execvpe(_UNSHARE[0], [*_UNSHARE, *sys.orig_argv], {**os.environ, _INSIDE: "1", "PATH": path})


def mount_tmpfs(directory, size_bytes):
    assert os.environ.get(_INSIDE), "call isolate() first"
    Path(directory).mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size_bytes},mode=700", "tmpfs", directory], check=True)


def unmount(directory):
    subprocess.run(["umount", "--lazy", directory], check=True)


class Network:
    def __init__(self):
        mount_tmpfs("/run", 1 << 20)  # Where `ip` keeps the names of namespaces.
        _ip("link set lo up", "link add name switch type bridge", "addr add 10.77.0.1/24 dev switch")
        _ip("link set switch up")
        self.hosts = {}

    def add(self, name):
        """Returns the options that start a server there."""
        host = self.hosts[name] = f"10.77.0.{len(self.hosts) + 2}"
        _ip(f"netns add {name}", f"link add name {name} type veth peer name {INTERFACE} netns {name}")
        _ip(f"link set {name} master switch up")
        _ip("link set lo up", f"addr add {host}/24 dev {INTERFACE}", f"link set {INTERFACE} up", inside=name)
        return {"host": host, "prefix": ["ip", "netns", "exec", name]}

    @contextlib.contextmanager
    def unplugged(self, name):
        """Everything to and from it vanishes."""
        _ip(f"link set {name} nomaster")
        try:
            yield
        finally:
            _ip(f"link set {name} master switch")

    @contextlib.contextmanager
    def unheard(self, name, other):
        """What it sends to one other server vanishes."""
        _ip(f"neigh replace {self.hosts[other]} lladdr 02:00:00:00:00:01 nud permanent dev {INTERFACE}", inside=name)
        try:
            yield
        finally:
            _ip(f"neigh del {self.hosts[other]} dev {INTERFACE}", inside=name)


def _ip(*commands, inside=None):
    where = ["-netns", inside] if inside else []
    subprocess.run(["ip", *where, "-batch", "-"], input="\n".join(commands), text=True, check=True)
