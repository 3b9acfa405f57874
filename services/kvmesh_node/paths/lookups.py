"""Answers lookups from indexes alone: this node's, then the controller's, confirmed by the holders."""

import time
from collections.abc import Hashable, Sequence

import numpy as np

from kvmesh_api.hashes import split_hashes
from kvmesh_api.keys import namespace_digests, needed_chunks, trailing_chunks
from kvmesh_api.limits import LEASE_S, check_key_count
from kvmesh_api.v1.cache_pb2 import Hit
from kvmesh_api.v1.model_pb2 import GPU, HOST, PEER, Model
from kvmesh_node import metrics
from kvmesh_node.catalog import Want, check_tenant, keys_in
from kvmesh_node.core.unlimited import UnlimitedCache
from kvmesh_node.paths.lengths import servable_lengths
from kvmesh_node.paths.loader import Loader
from kvmesh_node.peers.finder import Finder, Query
from kvmesh_node.tiers.tiers import Tiers


class Shape:
    """A model's namespaces, by rank and then by layer group, and what a hit needs of each."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.digests = namespace_digests(model)
        self.groups = list(model.groups) * model.world
        self.trailing = [trailing_chunks(group, model.chunk_tokens) for group in model.groups] * model.world

    def split(self, packed_hashes: bytes) -> list[bytes]:
        hashes = split_hashes(packed_hashes)
        check_key_count(len(hashes), len(self.digests))
        return hashes


class Lookup:
    """A prefix, and the tier of each of its chunks in each namespace."""

    def __init__(self, tiers: Tiers, shape: Shape, packed_hashes: bytes, tenant: bytes) -> None:
        self.started = time.monotonic()
        self.shape, self.hashes, self.tenant = shape, shape.split(packed_hashes), check_tenant(tenant)
        self.keys = [keys_in(digest, self.hashes) for digest in shape.digests]
        self.rows = [tiers.tiers_of(keys) for keys in self.keys]
        self.lengths = servable_lengths(self.rows, shape.trailing)
        self.holders: list[str] = []
        self.failure = ""

    @property
    def chunks(self) -> int:
        return self.lengths[-1] if self.lengths else 0


class Lookups:
    def __init__(self, tiers: Tiers, loader: Loader, finder: Finder, address: str) -> None:
        self.unlimited = UnlimitedCache()
        self._tiers, self._loader, self._finder = tiers, loader, finder
        self._here = [address] if address else []

    def peers_could_help(self, lookup: Lookup) -> bool:
        return lookup.chunks < len(lookup.hashes) and self._finder.connected

    async def add_peers(self, lookup: Lookup, lease: Hashable) -> None:
        first = min(gap for row in lookup.rows if (gap := row.find(0)) >= 0)
        absent = {
            key
            for keys, row in zip(lookup.keys, lookup.rows, strict=True)
            for key, tier in zip(keys[first:], row[first:], strict=True)
            if not tier
        }
        findings = await self._finder.locate(Query(lookup.shape.digests, lookup.hashes[first:], absent), lease)
        # Nothing was leased during the search, so what was here before it may be gone.
        lookup.rows = [self._tiers.tiers_of(keys) for keys in lookup.keys]
        if findings.found:
            for keys, row in zip(lookup.keys, lookup.rows, strict=True):
                row[:] = [tier or (PEER if key in findings.found else 0) for key, tier in zip(keys, row, strict=True)]
        lookup.lengths = servable_lengths(lookup.rows, lookup.shape.trailing)
        lookup.holders = [peer.address for peer in findings.holders]
        lookup.failure = "peer_failed" if findings.failed else ""

    def finish(self, lookup: Lookup, lease: Hashable) -> Hit:
        """Lease what is in host memory, and start loading the rest for the shards that are on this node."""
        tiers, shape, chunk_tokens = self._tiers, lookup.shape, lookup.shape.model.chunk_tokens
        slowest = bytes([GPU]) * lookup.chunks
        staged: list[Want] = []
        for digest, group, keys, row in zip(shape.digests, shape.groups, lookup.keys, lookup.rows, strict=True):
            needed = needed_chunks(group, chunk_tokens, lookup.chunks * chunk_tokens)
            part = slice(needed.start, needed.stop)
            in_host = tiers.in_host(keys[part])
            if space := tiers.catalog.get(digest):
                tiers.used(keys)
                if space.registrations and len(in_host) < len(needed):
                    staged += space.wants(lookup.hashes, lookup.tenant, (i for i in needed if row[i] != HOST))
            tiers.lease_found(lease, in_host, LEASE_S)
            if needed:
                slowest = slowest[: part.start] + _slower(slowest[part], self._with_gpus(keys[part], row[part]))
        if slowest and None not in shape.trailing:
            # No group needs the early chunks, so their tokens come by way of the last ones.
            slowest = bytes([max(slowest)]) * lookup.chunks
        self._loader.stage(sorted(staged, key=lambda want: want.position))
        self._count(lookup, slowest)
        lengths = lookup.lengths if any(shape.trailing) else ()
        holders = lookup.holders + self._here if lookup.chunks else ()
        return Hit(chunks=lookup.chunks, lengths=lengths, tiers=slowest, holders=holders)

    def _with_gpus(self, keys: Sequence[bytes], row: bytearray) -> bytearray:
        for gpu in self._tiers.gpus:
            row = bytearray(GPU if key in gpu.tier.chunks else tier for key, tier in zip(keys, row, strict=True))
        return row

    def _count(self, lookup: Lookup, slowest: bytes) -> None:
        chunk_tokens = lookup.shape.model.chunk_tokens
        metrics.ASKED_TOKENS.inc(len(lookup.hashes) * chunk_tokens)
        for tier, counter in metrics.HIT_TOKENS.items():
            if chunks := slowest.count(tier):
                counter.inc(chunks * chunk_tokens)
        if lookup.chunks < len(lookup.hashes):
            metrics.MISSES[lookup.failure or self._reason(lookup)].inc()
        # What this lookup hit, an unlimited cache would have too, whichever node stored it.
        self.unlimited.looked_up(lookup.keys[0], lookup.chunks)
        metrics.LOOKUP_SECONDS.observe(time.monotonic() - lookup.started)

    def _reason(self, lookup: Lookup) -> str:
        """Why the first chunk past the hit was a miss."""
        position, name = lookup.chunks, lookup.shape.model.name
        if any(row[position] for row in lookup.rows):
            return "incomplete"
        if any(self._tiers.has(space.digest + lookup.hashes[position]) for space in self._tiers.catalog.named(name)):
            return "other_namespace"
        return "controller_away" if self._finder.disconnected else "not_cached"


def _slower(one: bytes, other: bytearray) -> bytes:
    """For each chunk, the slower of two tiers. They are numbered from fast to slow."""
    if one.count(GPU) == len(one):
        return bytes(other)
    return np.maximum(np.frombuffer(one, np.uint8), np.frombuffer(other, np.uint8)).tobytes()
