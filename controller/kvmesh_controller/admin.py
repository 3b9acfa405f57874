"""AdminService for the whole cluster: each call goes to the nodes, and has a result for each."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from typing import Any

from google.protobuf.message import Message

from kvmesh_api.errors import InvalidRequest, NotFound, Unavailable
from kvmesh_api.limits import MAX_MESSAGE_BYTES
from kvmesh_api.v1 import admin_pb2 as pb
from kvmesh_api.v1.admin_pb2_grpc import AdminServiceServicer
from kvmesh_controller.cluster import Node
from kvmesh_controller.layouts import with_layouts
from kvmesh_controller.node_calls import MAX_DEADLINE_S, NodeCalls, Reply
from kvmesh_controller.prefetch_jobs import Part, job_id_of, parts_of, unknown_job
from kvmesh_controller.store.contract import Store, cluster_of

_QUICK_DEADLINE_S = 5.0
_SWITCH_WAIT_S = 2.0


class ClusterAdmin(AdminServiceServicer):
    """The calls that make sense only at one node stay unimplemented."""

    def __init__(self, store: Store, calls: NodeCalls) -> None:
        self._store, self._calls = store, calls

    async def Status(self, request: pb.StatusRequest, context: Any) -> pb.StatusResponse:
        replies = await self._ask("Status", self._named(request.nodes), pb.StatusRequest(), context, _QUICK_DEADLINE_S)
        cluster = cluster_of(self._store)
        own = pb.ControllerStatus(
            store=self._store.name,
            store_reachable=self._store.reachable,
            nodes=len(cluster.nodes),
            placements=len(cluster.placement),
        )
        response = pb.StatusResponse(controller=own, nodes=[status for reply in replies for status in _statuses(reply)])
        # Peers grow as the square of the nodes. Asking about fewer nodes brings them back.
        if response.ByteSize() > MAX_MESSAGE_BYTES:
            for status in response.nodes:
                del status.peers[:]
        return response

    async def Clear(self, request: pb.ClearRequest, context: Any) -> pb.ChangeResponse:
        return _changed(await self._ask("Clear", self._everyone("clear", request.all_nodes), request, context))

    async def Delete(self, request: pb.DeleteRequest, context: Any) -> pb.ChangeResponse:
        return _changed(await self._ask("Delete", self._everyone("delete", request.all_nodes), request, context))

    async def Pin(self, request: pb.PinRequest, context: Any) -> pb.ChangeResponse:
        calls = with_layouts(cluster_of(self._store), self._named(request.nodes), request)
        return _changed(await self._calls.fan_out("Pin", calls, MAX_DEADLINE_S, context.time_remaining()))

    async def Unpin(self, request: pb.PinRequest, context: Any) -> pb.ChangeResponse:
        return _changed(await self._ask("Unpin", self._named(request.nodes), request, context))

    async def Prefetch(self, request: pb.PrefetchRequest, context: Any) -> pb.PrefetchResponse:
        if not (nodes := self._named(request.nodes)):
            raise Unavailable("the cluster has no nodes to prefetch to")
        calls = with_layouts(cluster_of(self._store), nodes, request, request.world_size)
        replies = await self._calls.fan_out("Prefetch", calls, _QUICK_DEADLINE_S, context.time_remaining())
        if all(reply.error for reply in replies) and (error := replies[0].error):
            raise error
        parts = [Part(one.node.name, one.response.job_id if one.response else "") for one in replies]
        return pb.PrefetchResponse(
            job_id=job_id_of(parts) if any(part.job_id for part in parts) else "",
            chunks=max(reply.response.chunks for reply in replies if reply.response),
            nodes=_results(replies, "chunks"),
        )

    async def PrefetchStatus(self, request: pb.PrefetchStatusRequest, context: Any) -> pb.PrefetchStatusResponse:
        parts, nodes = parts_of(request.job_id), cluster_of(self._store).nodes
        live = [part for part in parts if part.job_id and part.node in nodes]
        calls = [(nodes[part.node], pb.PrefetchStatusRequest(job_id=part.job_id)) for part in live]
        replies = await self._calls.fan_out("PrefetchStatus", calls, _QUICK_DEADLINE_S, context.time_remaining())
        if all(isinstance(reply.error, NotFound) for reply in replies):
            raise unknown_job(request.job_id)
        answers = [reply.response for reply in replies if reply.response]
        states = pb.PrefetchStatusResponse
        lost = [
            pb.NodeResult(node=name, error="it has left the cluster" if job_id else "the prefetch did not start there")
            for name, job_id in sorted(set(parts).difference(live))
        ]
        return pb.PrefetchStatusResponse(
            state=states.PENDING if any(one.state == states.PENDING for one in answers) else states.COMPLETED,
            found_keys=sum(one.found_keys for one in answers),
            total_keys=sum(one.total_keys for one in answers),
            nodes=[*_results(replies, "found_keys"), *lost],
        )

    async def SwitchRole(self, request: pb.SwitchRoleRequest, context: Any) -> pb.SwitchRoleResponse:
        cluster = cluster_of(self._store)
        if not (engines := [engine for engine in cluster.engines.all() if engine.id == request.engine]):
            raise NotFound(f"the cluster has no engine {request.engine[:200]!r}; `kvmesh status` lists them")
        previous = engines[0].status.engine.role
        nodes = self._named({name for engine in engines for name in engine.reports})
        replies = await self._ask("SwitchRole", nodes, request, context, _QUICK_DEADLINE_S)
        for reply in replies:
            if reply.error:
                raise type(reply.error)(f"node {reply.node.name!r}: {reply.error}")
        # So that the caller's next Route already follows the switch.
        role, deadline = replies[0].response.role, time.monotonic() + _SWITCH_WAIT_S
        while any(engine.status.engine.role != role for engine in engines) and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        return pb.SwitchRoleResponse(previous=previous, role=role)

    async def _ask(
        self, method: str, nodes: Sequence[Node], request: Message, context: Any, each_s: float = MAX_DEADLINE_S
    ) -> list[Reply]:
        return await self._calls.fan_out(method, [(node, request) for node in nodes], each_s, context.time_remaining())

    def _named(self, names: Iterable[str]) -> list[Node]:
        """With no names, all."""
        nodes = cluster_of(self._store).nodes
        wanted = sorted(set(names) or nodes)
        if unknown := [name[:200] for name in wanted if name not in nodes]:
            raise NotFound(f"the cluster has no node {unknown[0]!r}; `kvmesh status` lists them")
        return [nodes[name] for name in wanted]

    def _everyone(self, verb: str, confirmed: bool) -> list[Node]:
        if not confirmed:
            raise InvalidRequest(f"this would {verb} on every node of the cluster; to mean that, give --all-nodes")
        return self._named(())


def _statuses(reply: Reply) -> Sequence[pb.NodeStatus]:
    if reply.error:
        return [pb.NodeStatus(name=reply.node.name, address=reply.node.address, error=reply.error_text)]
    return list(reply.response.nodes)


def _changed(replies: list[Reply]) -> pb.ChangeResponse:
    """What every node refuses is wrong with the request, and not with the nodes."""
    if replies and all(reply.refused for reply in replies) and (error := replies[0].error):
        raise error
    results = _results(replies, "chunks")
    return pb.ChangeResponse(chunks=sum(result.chunks for result in results), nodes=results)


def _results(replies: list[Reply], count: str) -> list[pb.NodeResult]:
    def result(reply: Reply) -> pb.NodeResult:
        if not reply.response:
            return pb.NodeResult(node=reply.node.name, error=reply.error_text)
        error = next(filter(None, (one.error for one in reply.response.nodes)), "")
        return pb.NodeResult(node=reply.node.name, chunks=getattr(reply.response, count), error=error)

    return list(map(result, replies))
