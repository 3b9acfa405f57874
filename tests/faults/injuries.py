"""What can go wrong. Each is a context manager that takes the rig, a victim and a generator, and heals on exit."""

import contextlib
import errno
import math
import shutil
import time

from faults import workload
from faults.rig import Engine
from faults.worker import Violation
from kvmesh_api.errors import Unavailable

KINDS = {}
"""By name: the injury, its weight, and the rig's lists of those who can suffer it."""


def _injury(weight, *victims):
    def register(function):
        KINDS[function.__name__] = contextlib.contextmanager(function), weight, victims
        return KINDS[function.__name__][0]

    return register


def process_of(victim):
    return victim.process if isinstance(victim, Engine) else victim


@_injury(4, "servers", "engines")
def kill(rig, victim, rng):
    process_of(victim).kill()
    yield
    process_of(victim).start()


@_injury(2, "nodes", "controllers")
def bounce(rig, victim, rng):
    """A restart that is faster than any heartbeat."""
    victim.kill()
    victim.start()
    yield


@_injury(2, "nodes", "controllers")
def terminate(rig, victim, rng):
    if status := victim.stop():
        raise Violation(f"{victim.name} exited with status {status} on SIGTERM")
    yield
    victim.start()


@_injury(8, "servers", "engines")
def freeze(rig, victim, rng):
    with _excused(victim):
        process_of(victim).freeze()
        yield
        process_of(victim).thaw()


@_injury(3, "engines")
def freeze_in_copy(rig, victim, rng):
    with _excused(victim):
        victim.ask("trap", 1)
        victim.process.freeze()
        yield
        victim.process.thaw()
        victim.ask("untrap")


@_injury(5, "servers")
def unplug(rig, victim, rng):
    with rig.network.unplugged(victim.name):
        yield


@_injury(4, "servers")
def cut_one_way(rig, victim, rng):
    other = rng.choice([one for one in (rig.controllers if victim is rig.etcd else rig.servers) if one is not victim])
    with rig.network.unheard(victim.name, other.name):
        yield


@_injury(1, "etcds")
def lose_etcd_data(rig, victim, rng):
    victim.kill()
    shutil.rmtree(rig.etcd_data / "member")
    yield
    victim.start()


@_injury(3, "nodes")
def damage_disk(rig, victim, rng):
    """Overwrite bytes all over the files: records, chunks and layouts alike."""
    for path in _files(rig, victim):
        with contextlib.suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
            size = file.seek(0, 2)
            for reach in (size, size, min(size, 4096)) if size else ():
                file.seek(rng.randrange(reach))
                file.write(rng.randbytes(rng.choice([1, 64])))
    yield


@_injury(2, "nodes")
def damage_files(rig, victim, rng):
    """Cut one file short, copy one over another, and delete one."""
    if len(files := _files(rig, victim)) >= 4:
        short, source, target, gone = rng.sample(files, 4)
        with contextlib.suppress(FileNotFoundError):
            with short.open("r+b") as file:
                file.truncate(rng.randrange(file.seek(0, 2) + 1))
            with target.open("r+b") as file:
                file.write(source.read_bytes())
            gone.unlink()
    yield


@_injury(2, "nodes")
def fill_disk(rig, victim, rng):
    """Take all the free space, and that of some files too, since the node would otherwise just reuse its own."""
    ballast, files = rig.disks[victim.name] / "ballast", _files(rig, victim)
    for path in rng.sample(files, len(files) // 3):
        path.unlink(missing_ok=True)
    with ballast.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    yield
    ballast.unlink()


@_injury(1, "nodes")
def clear(rig, victim, rng):
    """An operator's command, in the midst of transfers."""
    with victim.admin(20) as admin, contextlib.suppress(Unavailable):
        if rng.random() < 0.5:
            admin.clear(tiers=["host"])
        else:
            admin.delete(model=rng.choice(workload.MODELS).name, salt=rng.choice(workload.SALTS))
    yield


@contextlib.contextmanager
def _excused(victim):
    span = [time.monotonic(), math.inf]
    if isinstance(victim, Engine):
        victim.freezes.append(span)
    yield
    span[1] = time.monotonic()


def _files(rig, node):
    return sorted((rig.disks[node.name] / "cache").iterdir())
