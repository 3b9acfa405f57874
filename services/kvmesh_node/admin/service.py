"""AdminService, for one node."""

from kvmesh_api.errors import InvalidRequest, NotFound
from kvmesh_api.v1 import admin_pb2 as pb
from kvmesh_node.admin import links, pins, removal
from kvmesh_node.admin.prefetch import Prefetches
from kvmesh_node.admin.probes import Probe
from kvmesh_node.admin.status import node_status
from kvmesh_node.parts import Parts
from kvmesh_node.sessions.engines import Registration
from kvmesh_node.sessions.service import CacheService

_MAX_SLOTS_LENGTH = 1 << 20  # So that the question and its answer each fit a message of the engine's session.


class AdminService:
    def __init__(self, parts: Parts, sessions: CacheService) -> None:
        self._parts, self._sessions = parts, sessions
        self._prefetches = Prefetches(parts)

    async def Status(self, request: pb.StatusRequest, _: object) -> pb.StatusResponse:
        return pb.StatusResponse(nodes=[node_status(self._parts, len(self._sessions))])

    async def Clear(self, request: pb.ClearRequest, _: object) -> pb.ChangeResponse:
        return self._changed(await removal.clear(self._parts.tiers, request))

    async def Delete(self, request: pb.DeleteRequest, _: object) -> pb.ChangeResponse:
        return self._changed(await removal.delete(self._parts.tiers, request))

    async def Pin(self, request: pb.PinRequest, _: object) -> pb.ChangeResponse:
        return self._changed(await pins.pin(self._parts, request))

    async def Unpin(self, request: pb.PinRequest, _: object) -> pb.ChangeResponse:
        return self._changed(pins.unpin(self._parts, request))

    async def Prefetch(self, request: pb.PrefetchRequest, _: object) -> pb.PrefetchResponse:
        job = self._prefetches.submit(request)
        chunks = job.chunks if job else 0
        return pb.PrefetchResponse(job_id=job.id if job else "", chunks=chunks, nodes=self._results(chunks))

    async def PrefetchStatus(self, request: pb.PrefetchStatusRequest, _: object) -> pb.PrefetchStatusResponse:
        job, states = self._prefetches.job(request.job_id), pb.PrefetchStatusResponse
        return pb.PrefetchStatusResponse(
            state=states.COMPLETED if job.completed_at else states.PENDING,
            found_keys=job.found_keys,
            total_keys=job.total_keys,
            nodes=self._results(job.found_keys),
        )

    async def StoreProbe(self, request: pb.ProbeRequest, _: object) -> pb.ProbeResponse:
        return await Probe(self._parts, request).store()

    async def RetrieveProbe(self, request: pb.ProbeRequest, _: object) -> pb.ProbeResponse:
        return await Probe(self._parts, request).retrieve()

    async def EngineInfo(self, request: pb.EngineInfoRequest, _: object) -> pb.EngineInfoResponse:
        shards = self._shards(request.engine)
        return pb.EngineInfoResponse(
            shards=[pb.ShardInfo(engine=s.engine, model=s.shape.model, rank=s.rank, layers=s.layers) for s in shards]
        )

    async def Checksum(self, request: pb.ChecksumRequest, _: object) -> pb.ChecksumResponse:
        if len(request.slots) > _MAX_SLOTS_LENGTH:
            raise InvalidRequest(f"the slots take {len(request.slots)} characters; the limit is {_MAX_SLOTS_LENGTH}")
        shards = [
            one for one in self._shards(request.engine) if not request.HasField("rank") or one.rank == request.rank
        ]
        if not shards:
            raise NotFound("no engine has such a shard's tensors registered with this node; EngineInfo lists them")
        if len(choices := {(one.engine.id, one.rank) for one in shards}) > 1:
            listed = ", ".join(f"{engine!r} rank {rank}" for engine, rank in sorted(choices)[:20])
            raise InvalidRequest(f"name an engine and a rank, one of: {listed}")
        return await shards[-1].session.checksum(shards[-1].cache, request)

    async def RecordSlots(self, request: pb.RecordSlotsRequest, _: object) -> pb.RecordSlotsResponse:
        if request.HasField("enabled"):
            self._sessions.record_slots = request.enabled
            self._sessions.notify_all()
        return pb.RecordSlotsResponse(enabled=self._sessions.record_slots)

    async def Link(self, request: pb.LinkRequest, _: object) -> pb.LinkResponse:
        return await links.link(self._parts, request)

    async def Unlink(self, request: pb.UnlinkRequest, _: object) -> pb.LinkResponse:
        return await links.unlink(self._parts, request)

    async def CheckLink(self, request: pb.LinkRequest, _: object) -> pb.LinkResponse:
        return await links.check_link(self._parts, request)

    async def SwitchRole(self, request: pb.SwitchRoleRequest, _: object) -> pb.SwitchRoleResponse:
        previous = self._parts.engines.switch_role(request.engine, request.role)
        return pb.SwitchRoleResponse(previous=previous, role=request.role)

    def _shards(self, engine_id: str) -> list[Registration]:
        engines = self._parts.engines
        return [one for one in (engines.of(engine_id) if engine_id else engines) if one.spaces]

    def _changed(self, chunks: int) -> pb.ChangeResponse:
        return pb.ChangeResponse(chunks=chunks, nodes=self._results(chunks))

    def _results(self, chunks: int) -> list[pb.NodeResult]:
        return [pb.NodeResult(node=self._parts.name, chunks=chunks)]
