"""A node's state, as `Status` reports it."""

import time

from kvmesh_api import VERSION
from kvmesh_api.keys import model_digest
from kvmesh_api.v1.admin_pb2 import ModelStatus, NodeStatus, PeerStatus, TierStatus
from kvmesh_api.v1.model_pb2 import GPU, HOST, Tier
from kvmesh_node import metrics
from kvmesh_node.core.tier import MemoryTier
from kvmesh_node.parts import Parts
from kvmesh_node.tiers.tiers import Tiers


def node_status(parts: Parts, clients: int) -> NodeStatus:
    tiers = parts.tiers
    return NodeStatus(
        name=parts.name,
        address=parts.address,
        boot_id=parts.boot_id,
        version=VERSION,
        transport=parts.exchange.name if parts.exchange else "none",
        controller="connected" if parts.finder.connected else "disconnected" if parts.reporter else "none",
        tiers=_tiers(tiers),
        models=_models(tiers),
        engines=parts.engines.statuses(),
        peers=[
            PeerStatus(
                address=peer.address,
                name=peer.name,
                transport=peer.transport,
                healthy=not peer.failures,
                linked=peer.linked,
                received_bytes=peer.received_bytes,
            )
            for peer in parts.peers
        ],
        clients=clients,
        leases=len(tiers.leases),
        holds=tiers.host.holds + sum(gpu.tier.holds for gpu in tiers.gpus),
        pinned_bytes=tiers.pins.leased_bytes,
        asked_tokens=metrics.total(metrics.ASKED_TOKENS),
        hit_tokens=metrics.total(*metrics.HIT_TOKENS.values()),
        dropped_stores=metrics.total(metrics.DROPPED_STORES),
        uptime_seconds=time.monotonic() - parts.started_at,
    )


def _tiers(tiers: Tiers) -> list[TierStatus]:
    return [
        *(_memory(GPU, gpu.tier, gpu.arena.device, gpu.error) for gpu in tiers.gpus),
        _memory(HOST, tiers.host, "", tiers.error),
        *([] if tiers.disk is None else [tiers.disk.status()]),
    ]


def _memory(kind: "Tier.ValueType", tier: MemoryTier, device: str, error: str) -> TierStatus:
    return TierStatus(
        tier=kind,
        device=device,
        chunks=len(tier.chunks),
        capacity_bytes=tier.capacity_bytes,
        ready_bytes=tier.ready_bytes,
        error=error,
        **{f"{state}_bytes": size for state, size in tier.usage()._asdict().items()},
    )


def _models(tiers: Tiers) -> list[ModelStatus]:
    models: dict[bytes, ModelStatus] = {}
    for space in tiers.catalog:
        model = space.namespace.model
        status = models.setdefault(model_digest(model), ModelStatus(model=model))
        status.host_chunks += space.host_chunks
        status.host_bytes += space.host_chunks * space.chunk_bytes
    return list(models.values())
