"""Times each tier through the public client, on nodes of its own."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import kvmesh
from kvmesh_api.admin import Admin
from kvmesh_api.v1.admin_pb2 import TierStatus
from kvmesh_api.v1.model_pb2 import DISK, GPU, HOST
from kvmesh_cli.bench import limits
from kvmesh_cli.bench.engine import CHUNK_BYTES, MODEL, Engine
from kvmesh_cli.local import LocalCluster, Process
from kvmesh_ops.crew import Crew

_SETTLE_DEADLINE_S = 120.0


class Measurement(NamedTuple):
    path: str
    seconds: float
    limit: str
    limit_seconds: float


def host_tier(engine: Engine, gpu: bool) -> Iterator[Measurement]:
    with LocalCluster() as cluster, _node(cluster, engine) as (admin, cache):
        store_s = _best_s(admin.clear, lambda: engine.store(cache))
        load_s = _load_s(engine, cache, lambda: None)
    if gpu:
        yield Measurement("host store", store_s, "pinned copy", limits.cuda_copy_s(engine.size_bytes, "cuda", "cpu"))
        yield Measurement("host load", load_s, "pinned copy", limits.cuda_copy_s(engine.size_bytes, "cpu", "cuda"))
    else:
        threads, bare = Crew().threads, limits.Limits(engine.size_bytes)
        limit = f"memcpy on {threads} threads", min(bare.memcpy_s(threads) for _ in range(limits.ROUNDS))
        yield from (Measurement("host store", store_s, *limit), Measurement("host load", load_s, *limit))


def gpu_tier(engine: Engine) -> Iterator[Measurement]:
    with LocalCluster() as cluster, _node(cluster, engine, "--gpu-memory", _room(engine)) as (admin, cache):
        engine.store(cache)
        admin.prefetch(MODEL, engine.tokens, target="gpu")
        _wait_for("the GPU tier to fill", lambda: _is_full(admin, GPU, engine))
        load_s = _load_s(engine, cache, lambda: None)
    yield Measurement("gpu load", load_s, "device copy", limits.cuda_copy_s(engine.size_bytes, "cuda", "cuda"))


def disk_tier(engine: Engine, directory: Path) -> Iterator[Measurement]:
    with (
        tempfile.TemporaryDirectory(prefix="kvmesh-bench-", dir=directory) as scratch,
        LocalCluster() as cluster,
        _node(cluster, engine, "--disk", scratch, "--disk-size", 2 * _room(engine)) as (admin, cache),
    ):
        engine.store(cache)
        _wait_for("the chunks to be written to disk", lambda: _is_full(admin, DISK, engine))
        load_s = _load_s(engine, cache, lambda: admin.clear(tiers=["host"]))
    yield Measurement("disk load", load_s, "direct read", limits.Limits(engine.size_bytes).direct_read_s(directory))


def peer_tier(engine: Engine) -> Iterator[Measurement]:
    with LocalCluster() as cluster:
        controller = cluster.controller()
        with (
            controller.admin() as placement,
            _node(cluster, engine, controllers=[controller]) as (_, theirs),
            _node(cluster, engine, controllers=[controller]) as (admin, ours),
        ):
            engine.store(theirs)
            chunks = engine.size_bytes // CHUNK_BYTES
            _wait_for("the controller to hear of them", lambda: placement.status().controller.placements >= chunks)
            load_s = _load_s(engine, ours, admin.clear)
            transport = admin.status().nodes[0].peers[0].transport
    bare = limits.Limits(engine.size_bytes)
    bare_s = min(bare.loopback_s() for _ in range(limits.ROUNDS))
    yield Measurement(f"peer load ({transport})", load_s, "two loopback TCP streams", bare_s)


@contextmanager
def _node(
    cluster: LocalCluster, engine: Engine, *flags: object, controllers: list[Process] | None = None
) -> Iterator[tuple[Admin, kvmesh.Cache]]:
    node = cluster.node(*flags, controllers=controllers or [], host_memory=str(_room(engine)))
    with node.admin() as admin, kvmesh.connect(node.socket) as client:
        cache = engine.attach(client)
        _wait_for("the host tier to be ready", lambda: (host := _tier(admin, HOST)).ready_bytes == host.capacity_bytes)
        yield admin, cache


def _room(engine: Engine) -> int:
    """Enough that a lookup can lease the whole prompt."""
    return 2 * engine.size_bytes


def _load_s(engine: Engine, cache: kvmesh.Cache, make_cold: Callable[[], object]) -> float:
    def prepare() -> None:
        make_cold()
        engine.forget()

    seconds = _best_s(prepare, lambda: engine.load(cache))
    engine.verify()
    return seconds


def _best_s(prepare: Callable[[], object], action: Callable[[], object]) -> float:
    def once() -> float:
        prepare()
        return limits.timed(action)

    # The extra round pays for first use: connections, and page tables.
    return min(once() for _ in range(limits.ROUNDS + 1))


def _tier(admin: Admin, tier: int) -> TierStatus:
    return next(each for each in admin.status().nodes[0].tiers if each.tier == tier)


def _is_full(admin: Admin, tier: int, engine: Engine) -> bool:
    status = _tier(admin, tier)
    if status.error:
        raise kvmesh.Unavailable(status.error)
    return status.chunks * CHUNK_BYTES >= engine.size_bytes


def _wait_for(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _SETTLE_DEADLINE_S
    while not condition():
        if time.monotonic() > deadline:
            raise kvmesh.Unavailable(f"gave up after {_SETTLE_DEADLINE_S:.0f} s of waiting for {what}")
        time.sleep(0.02)
