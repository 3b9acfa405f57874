"""Link, CheckLink and Unlink: connections to peers, ahead of traffic and after it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence

from kvmesh_api.errors import Error, InvalidRequest, Unavailable
from kvmesh_api.limits import CHUNK_TOKENS, check_seconds
from kvmesh_api.v1.admin_pb2 import LinkRequest, LinkResponse, LinkResult, ProbeRequest, UnlinkRequest
from kvmesh_node.admin.probes import CHUNK_BYTES, Probe
from kvmesh_node.parts import Parts
from kvmesh_node.peers.directory import MAX_PEERS
from kvmesh_node.peers.offers import offer
from kvmesh_node.waiting import by_deadline

_TIMEOUT_S = 5.0
_RETRY_S = 0.2


async def link(parts: Parts, request: LinkRequest) -> LinkResponse:
    async def connect(result: LinkResult, deadline: float) -> None:
        peer = parts.peers.get(result.peer)
        while not result.transport:
            try:
                await peer.connect()
                peer.linked, result.transport = True, peer.transport
            except Unavailable:  # It may be starting.
                if time.monotonic() + 2 * _RETRY_S > deadline:
                    raise
                await asyncio.sleep(_RETRY_S)

    return await _for_each(request.peers, request.timeout_seconds, connect)


async def check_link(parts: Parts, request: LinkRequest) -> LinkResponse:
    async def send_a_chunk(result: LinkResult, deadline: float) -> None:
        peer, leases = parts.peers.get(result.peer), parts.tiers.leases
        probe = Probe(parts, ProbeRequest(end=CHUNK_TOKENS, seed=secrets.randbits(64)), transient=True)
        left_s = deadline - time.monotonic()

        def keep(keys: list[bytes]) -> None:
            leases.grant(probe, parts.tiers.in_host(keys), left_s)

        try:
            if not (await probe.store(keep)).tokens:
                raise Unavailable("this node has no room for a test chunk")
            response = await offer(parts, peer, probe.space, probe.hashes, probe.tenant, left_s, discard=True)
        finally:
            leases.release(probe)
        if not response.chunks:
            raise Unavailable(f"the peer answered, but could not fetch from {parts.address}; its log says why")
        result.transport, result.size_bytes = response.transport, CHUNK_BYTES

    return await _for_each(request.peers, request.timeout_seconds, send_a_chunk)


async def unlink(parts: Parts, request: UnlinkRequest) -> LinkResponse:
    async def disconnect(result: LinkResult, deadline: float) -> None:
        if peer := parts.peers.find(result.peer):
            if not request.force and not await peer.drain(deadline - _RETRY_S):
                raise Unavailable("transfers from it are still running; wait longer, or use force")
            parts.peers.remove(peer)

    return await _for_each(request.peers, request.timeout_seconds, disconnect)


async def _for_each(
    addresses: Sequence[str], timeout_s: float, job: Callable[[LinkResult, float], Awaitable[None]]
) -> LinkResponse:
    """Run a job for all the peers at once. Each fills in its own result."""
    if not 0 < len(addresses) <= MAX_PEERS:
        raise InvalidRequest(f"{len(addresses)} peers were named; give 1 to {MAX_PEERS}, each as HOST:PORT")
    timeout_s, started = check_seconds("timeout_seconds", timeout_s, _TIMEOUT_S), time.monotonic()

    async def run(address: str) -> LinkResult:
        result = LinkResult(peer=address[:300])
        try:
            if not await by_deadline(job(result, started + timeout_s), started + timeout_s):
                result.error = f"no answer within {timeout_s:g} s"
        except Error as error:
            result.error = str(error)
        result.seconds = time.monotonic() - started
        return result

    return LinkResponse(peers=await asyncio.gather(*map(run, addresses)))
