"""Pin and Unpin. A pin is a long lease on a prefix, named by its last key in each namespace."""

from contextlib import aclosing

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import check_seconds
from kvmesh_api.sizes import format_size
from kvmesh_api.v1.admin_pb2 import PinRequest
from kvmesh_node.admin.prefixes import Target, targets
from kvmesh_node.catalog import Want
from kvmesh_node.parts import Parts
from kvmesh_node.paths.warming import warm

_PIN_S = 3600.0


async def pin(parts: Parts, request: PinRequest) -> int:
    """Returns how many chunks are pinned: those that are cached somewhere now. Past the cap, none are."""
    ttl_s, pins = check_seconds("ttl_seconds", request.ttl_seconds, _PIN_S), parts.tiers.pins
    pinned = 0
    fresh: list[bytes] = []
    try:
        for target in _targets(parts, request):
            async with target.wants(parts) as namespaces:
                for wants in namespaces:
                    fresh += [wants[-1].key] if wants[-1].key not in pins else []
                    pinned += await _pin_namespace(parts, wants, ttl_s)
    except InvalidRequest:
        for name in fresh:
            pins.release(name)
        raise
    return pinned


def unpin(parts: Parts, request: PinRequest) -> int:
    names = [digest + target.hashes[-1] for target in _targets(parts, request) for digest in target.shape.digests]
    unpinned = sum(map(parts.tiers.pins.release, names))
    parts.tiers.room_made()
    return unpinned


async def _pin_namespace(parts: Parts, wants: list[Want], ttl_s: float) -> int:
    pins, pinned = parts.tiers.pins, 0
    async with aclosing(warm(parts.tiers, parts.loader, "prefetch", wants)) as batches:
        async for chunks in batches:
            cached = parts.tiers.in_host([chunk.key for chunk in chunks])
            if pins.grant(wants[-1].key, cached, ttl_s) < len(cached):
                raise InvalidRequest(
                    f"this would pin more than {format_size(pins.cap_bytes)}, a quarter of host memory; "
                    "unpin something, or pin a shorter prefix"
                )
            pinned += len(cached)
    return pinned


def _targets(parts: Parts, request: PinRequest) -> list[Target]:
    return [target for target in targets(parts, request) if target.hashes]
