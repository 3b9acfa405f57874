"""Sends chunks to another node ahead of its need, by inviting it to fetch them."""

from kvmesh_api.limits import PROTOCOL
from kvmesh_api.v1.peer_pb2 import OfferRequest, OfferResponse
from kvmesh_node.catalog import Space
from kvmesh_node.parts import Parts
from kvmesh_node.peers.directory import Peer


async def offer(
    parts: Parts, peer: Peer, space: Space, hashes: list[bytes], tenant: bytes, timeout_s: float, discard: bool = False
) -> OfferResponse:
    """Offer those of a prefix's chunks that this node has. The peer fetches only those that it lacks."""
    request = OfferRequest(
        protocol=PROTOCOL,
        source=parts.address,
        namespace=space.namespace,
        hashes=b"".join(hashes),
        tenant=tenant,
        offered=bytes(parts.tiers.tiers_of(space.keys(hashes))),
        discard=discard,
    )
    return await peer.ask(lambda stub: stub.Offer(request, timeout=timeout_s))
