"""Prefetch jobs. What they load stays cached, but nothing keeps it from eviction."""

import secrets
import time
from collections import OrderedDict
from contextlib import aclosing
from dataclasses import dataclass

from kvmesh_api.errors import InvalidRequest, NotFound, Unavailable
from kvmesh_api.v1.admin_pb2 import PrefetchRequest
from kvmesh_api.v1.model_pb2 import DISK, GPU, HOST, PEER, Tier
from kvmesh_node.admin.prefixes import Target, hashed_target, targets
from kvmesh_node.catalog import Space, Want
from kvmesh_node.parts import Parts
from kvmesh_node.paths.warming import warm
from kvmesh_node.tiers.gpu import GpuTier

_JOB_S = 600.0
_MAX_JOBS = 4096
_MAX_RUNNING = 64


@dataclass(eq=False)
class Job:
    id: str
    chunks: int
    total_keys: int
    found_keys: int = 0
    completed_at: float | None = None


class Prefetches:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._running: dict[str, Job] = {}
        self._completed: OrderedDict[str, Job] = OrderedDict()

    def submit(self, request: PrefetchRequest) -> Job | None:
        """None if the tokens fill no chunk."""
        self._check_direction(request)
        if request.HasField("hashed"):
            found = [hashed_target(request.hashed)]
        else:
            found = targets(self._parts, request, request.world_size)
        if not (chunks := max(len(target.hashes) for target in found)):
            return None
        if len(self._running) >= _MAX_RUNNING:
            raise Unavailable(f"{_MAX_RUNNING} prefetches are already running; try again when some have completed")
        job = Job(secrets.token_hex(8), chunks, sum(len(target.hashes) * len(target.shape.digests) for target in found))
        self._running[job.id] = job
        self._parts.tasks.spawn(self._run(job, found, request.source, request.target))
        return job

    def job(self, job_id: str) -> Job:
        self._expire()
        if job := self._running.get(job_id) or self._completed.get(job_id):
            return job
        raise NotFound(
            f"there is no prefetch job {job_id[:100]!r}; a job is kept for {_JOB_S:.0f} s after it completes"
        )

    def _check_direction(self, request: PrefetchRequest) -> None:
        if request.source not in (0, DISK, PEER) or request.target not in (0, HOST, GPU):
            source, target = (
                Tier.Name(tier) if tier in Tier.values() else tier for tier in (request.source, request.target)
            )
            raise InvalidRequest(f"a prefetch goes from DISK or PEER to HOST or GPU, not from {source} to {target}")
        if request.source == DISK and self._parts.tiers.disk is None:
            raise InvalidRequest("this node has no disk tier to prefetch from; start it with --disk")
        if request.target == GPU and not self._parts.tiers.gpus:
            raise InvalidRequest("this node has no GPU tier to prefetch into; start it with --gpu-memory")

    async def _run(self, job: Job, found: list[Target], source: int, target: int) -> None:
        try:
            for prefix in found:
                async with prefix.wants(self._parts, from_peers=source != DISK) as namespaces:
                    for wants in filter(None, namespaces):
                        await self._load(job, wants, source, self._gpus(wants[0].space) if target == GPU else [])
        finally:
            job.completed_at = time.monotonic()
            self._completed[job.id] = self._running.pop(job.id)
            self._expire()

    async def _load(self, job: Job, wants: list[Want], source: int, gpus: list[GpuTier]) -> None:
        tiers, keys = self._parts.tiers, [want.key for want in wants]
        if source == DISK:
            wants = [want for want in wants if tiers.has(want.key)]
        for tier in (tiers.host, *(gpu.tier for gpu in gpus)):
            tier.storing(keys)
        async with aclosing(warm(tiers, self._parts.loader, "prefetch", wants)) as batches:
            async for chunks in batches:
                for chunk in chunks:
                    job.found_keys += all([await gpu.fill(chunk.key) for gpu in gpus])

    def _gpus(self, space: Space) -> list[GpuTier]:
        """The GPUs of the engines that read this shard. Before any has attached, ranks take the GPUs in order."""
        tiers = self._parts.tiers
        devices = {registration.device for registration in self._parts.engines if space in registration.spaces}
        return list(filter(None, map(tiers.gpu, devices))) or [tiers.gpus[space.namespace.rank % len(tiers.gpus)]]

    def _expire(self) -> None:
        stale = time.monotonic() - _JOB_S
        while self._completed and (
            len(self._completed) > _MAX_JOBS or (next(iter(self._completed.values())).completed_at or 0) < stale
        ):
            self._completed.popitem(last=False)
