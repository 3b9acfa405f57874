"""PeerService: what other nodes ask of this one."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from kvmesh_api.errors import Error, InvalidRequest
from kvmesh_api.hashes import split_hashes
from kvmesh_api.limits import check_key_count, check_name, check_protocol
from kvmesh_api.v1 import peer_pb2 as pb
from kvmesh_api.v1.fetch_pb2 import FetchRequest, FetchResponse
from kvmesh_api.v1.model_pb2 import HOST
from kvmesh_node.catalog import check_tenant, marked
from kvmesh_node.parts import Parts
from kvmesh_node.paths.hand_offs import check_ticket
from kvmesh_node.paths.reader import Reader
from kvmesh_node.paths.warming import warm
from kvmesh_node.peers.finder import PEER_LEASE_S
from kvmesh_node.transfer.exchange import Exchange

_MAX_LEASE_BYTES = 64


class PeerService:
    def __init__(self, parts: Parts, exchange: Exchange) -> None:
        self._parts, self._tiers, self._exchange = parts, parts.tiers, exchange

    async def Lease(self, request: pb.LeaseRequest, _: object) -> pb.LeaseResponse:
        check_protocol("the peer", request.protocol)
        hashes, tiers = split_hashes(request.hashes), self._tiers
        check_key_count(max(1, len(hashes)), len(request.namespaces))
        if len(request.lease) > _MAX_LEASE_BYTES:
            raise InvalidRequest(f"a lease's id may have {_MAX_LEASE_BYTES} bytes, not {len(request.lease)}")
        if request.ticket:
            await self._parts.hand_offs.wait(check_ticket(request.ticket), request.namespaces)
        response = pb.LeaseResponse(node=self._parts.name)
        for digest in request.namespaces:
            stock = response.stock.add()
            if space := tiers.catalog.get(digest):
                keys = space.keys(hashes)
                stock.namespace.CopyFrom(space.namespace)
                stock.tiers = bytes(tiers.tiers_of(keys))
                tiers.used(keys)
                tiers.lease_found(request.lease, tiers.in_host(keys), PEER_LEASE_S)
        return response

    async def Fetch(self, request: FetchRequest, _: object) -> AsyncIterator[FetchResponse]:
        check_name("the peer's name", request.node)
        wants = []
        if hashes := split_hashes(request.hashes):
            try:
                space = self._tiers.catalog.learn(request.namespace)
            except Error:
                return  # To this node it means other tensors, or none.
            # Only what is here now: never by way of a third node, which could be waiting for this one.
            here = (self._tiers.tiers_of(space.keys(hashes)) + b"\0").index(0)
            wants = space.wants(hashes, b"", range(here))
        reader = Reader(self._tiers, self._parts.loader, ("peer", request.node), wants)
        async for response in self._exchange.serve(request, reader):
            yield response

    async def Release(self, request: pb.ReleaseRequest, _: object) -> pb.ReleaseResponse:
        self._tiers.end_lease(request.lease)
        if request.ticket:
            self._parts.hand_offs.end(check_ticket(request.ticket), request.namespaces)
        return pb.ReleaseResponse()

    async def Offer(self, request: pb.OfferRequest, _: object) -> pb.OfferResponse:
        check_protocol("the peer", request.protocol)
        hashes, parts = split_hashes(request.hashes), self._parts
        positions, tenant = marked(request.offered, len(hashes)), check_tenant(request.tenant)
        peer, space = parts.peers.get(request.source), self._tiers.catalog.learn(request.namespace)
        wants = space.wants(hashes, tenant, positions, tail=request.discard)
        for want in wants:
            parts.sources.add(want.key, peer, HOST)
        self._tiers.host.storing(space.keys(hashes))
        landed = 0
        parts.sources.keep(offer := object(), {want.key for want in wants})
        try:
            async with aclosing(warm(self._tiers, parts.loader, ("peer", request.source), wants)) as batches:
                async for chunks in batches:
                    landed += len(chunks)
        finally:
            parts.sources.let_go(offer)
        return pb.OfferResponse(chunks=landed, transport=peer.transport)
