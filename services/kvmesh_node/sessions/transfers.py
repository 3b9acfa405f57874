"""A client's stores and retrieves, as the node sees them: a series of grants."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from kvmesh_api.errors import Error, InvalidRequest
from kvmesh_api.keys import needed_chunks
from kvmesh_api.limits import MAX_SHARDS, check_seconds
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_node import metrics
from kvmesh_node.catalog import Space, Want, check_tenant, marked
from kvmesh_node.parts import Parts
from kvmesh_node.paths.hand_offs import check_ticket
from kvmesh_node.paths.lengths import servable_lengths
from kvmesh_node.paths.reader import Claim, Reader
from kvmesh_node.paths.writer import Writer
from kvmesh_node.peers.finder import MAX_HOLDERS
from kvmesh_node.peers.offers import offer
from kvmesh_node.peers.search import Search
from kvmesh_node.sessions.engines import Registration

_HAND_OFF_S = 60.0
_OFFER_S = 60.0
_MAX_TASKS = 1 << 14


class _Transfer:
    def __init__(self, parts: Parts, registration: Registration, chunks: pb.Chunks) -> None:
        if not registration.spaces or len(chunks.wanted) != len(registration.spaces):
            raise InvalidRequest(f"the cache has {len(registration.spaces)} layer groups, not {len(chunks.wanted)}")
        self._parts, self._shape = parts, registration.shape
        self._hashes, self._tenant = self._shape.split(chunks.hashes), check_tenant(chunks.tenant)
        self._hand_off = chunks.hand_off
        self._ticket = check_ticket(chunks.hand_off.ticket) if chunks.HasField("hand_off") else b""
        if self._hand_off.tail_tokens >= self._shape.model.chunk_tokens:
            raise InvalidRequest("the hand-off's tail must be shorter than a chunk")
        self._spaces: list[Space] = []
        self._wants: list[Want] = []
        for space, mask in zip(registration.spaces, chunks.wanted, strict=True):
            if mask:
                self._spaces.append(space)
                positions = marked(mask, len(self._hashes))
                self._wants += space.wants(self._hashes, self._tenant, positions, bool(self._hand_off.tail_tokens))
        self._digests = [space.digest for space in self._spaces]
        self._wants.sort(key=lambda want: want.position)
        self.keys = len(self._hashes) * len(registration.spaces)
        """How many it names, which is what its memory goes by."""
        self._started, self._moved_bytes = time.monotonic(), 0

    @property
    def _whole_hashes(self) -> list[bytes]:
        return self._hashes[:-1] if self._hand_off.tail_tokens else self._hashes

    def _grant(self, claims: Sequence[Claim]) -> pb.Grant:
        tiers = self._parts.tiers
        arenas = {tier: number for number, tier in enumerate((tiers.host, *(gpu.tier for gpu in tiers.gpus)))}
        rows = [
            (want.space.namespace.group, arenas[tier], want.position, *extent)
            for want, tier, chunk, _ in claims
            for extent in chunk.extents
        ]
        self._moved_bytes += sum(claim.chunk.size_bytes for claim in claims)
        return pb.Grant(extents=np.array(rows, "<i8").tobytes())


class Store(_Transfer):
    def __init__(self, parts: Parts, registration: Registration, call: pb.Store) -> None:
        super().__init__(parts, registration, call.chunks)
        self._destination = call.destination
        self._ttl_s = check_seconds("the hand-off's ttl", self._hand_off.ttl_seconds, _HAND_OFF_S)
        self._kept = bool(self._ticket)
        self._published = False
        self._writer = Writer(parts.tiers, registration.session, self._wants, self._keep)
        for space in self._spaces:
            keys = space.keys(self._whole_hashes)
            parts.tiers.host.storing(keys)
            if space.digest == self._shape.digests[0]:
                parts.lookups.unlimited.stored(keys)
            if self._kept:
                self._keep(self._needed_keys(space))

    async def next(self) -> pb.Grant:
        self._writer.commit()
        if await self._writer.next():
            return self._grant(self._writer.batch)
        metrics.moved("store", self._moved_bytes, time.monotonic() - self._started)
        metrics.DROPPED_STORES.inc(self._writer.dropped)
        if self._destination and len(self._parts.tasks) < _MAX_TASKS:
            self._parts.tasks.spawn(self._send_on())
        return pb.Grant(cached_chunks=self._publish() if self._ticket else self._cached_chunks())

    def close(self) -> None:
        self._writer.close()
        if self._ticket and not self._published:
            self._parts.hand_offs.end(self._ticket, self._digests)

    def _cached_chunks(self) -> int:
        if not self._spaces:
            return 0
        rows = [self._parts.tiers.tiers_of(space.keys(self._hashes)) for space in self._spaces]
        lengths = servable_lengths(rows, [self._shape.trailing[space.namespace.group] for space in self._spaces])
        return lengths[-1] if lengths else 0

    def _keep(self, keys: list[bytes]) -> None:
        for space in self._spaces if self._kept else ():
            own = [key for key in keys if key.startswith(space.digest)]
            self._kept &= self._parts.hand_offs.keep(self._ticket, space, own, self._ttl_s)

    def _needed_keys(self, space: Space) -> list[bytes]:
        chunk_tokens = self._shape.model.chunk_tokens
        tokens = len(self._whole_hashes) * chunk_tokens + self._hand_off.tail_tokens
        needed = needed_chunks(space.group, chunk_tokens, tokens)
        return space.keys(self._hashes[needed.start : needed.stop])

    def _publish(self) -> int:
        """All the chunks if the hand-off is whole and safe from eviction, and else none."""
        needed = [key for space in self._spaces for key in self._needed_keys(space)]
        self._keep(needed)
        self._published = self._kept and all(map(self._parts.tiers.has, needed))
        if self._published:
            self._parts.hand_offs.published(self._ticket, self._digests)
        return len(self._hashes) * self._published

    async def _send_on(self) -> None:
        if self._destination != self._parts.address:
            with suppress(Error):  # The decoder fetches for itself whatever has not come.
                peer = self._parts.peers.get(self._destination)
                for space in self._spaces if peer.usable else ():
                    await offer(self._parts, peer, space, self._whole_hashes, self._tenant, _OFFER_S)


class Retrieve(_Transfer):
    def __init__(self, parts: Parts, registration: Registration, call: pb.Retrieve) -> None:
        super().__init__(parts, registration, call.chunks)
        self._gpu = parts.tiers.gpu(registration.device)
        search = self._search = Search(parts, self._digests, self._hashes)
        _, elsewhere = _here_and_elsewhere(parts, call.holders[: MAX_HOLDERS + 1])
        # Chunks are right by their keys, so those that are here are copied while we wait for the ticket.
        self._publishing = parts.tasks.spawn(self._await_ticket()) if self._ticket and self._wants else None
        searches = self._join_ticket, partial(search.ask, elsewhere), search.ask_controller
        self._reader = Reader(
            parts.tiers, parts.loader, registration.session, self._wants, gpu=self._gpu, searches=searches
        )
        for space in self._spaces:
            if self._gpu:
                self._gpu.reused(space.keys(self._whole_hashes))
            if self._ticket:
                parts.tiers.used(space.keys(self._whole_hashes))

    async def next(self) -> pb.Grant:
        await self._reader.next()
        batch = self._reader.batch
        if self._gpu:
            self._gpu.fill_later(claim.want.key for claim in batch if claim.tier is not self._gpu.tier)
        if not (batch or self._reader.finished):
            metrics.FAILED_RETRIEVES.inc()
        grant = self._grant(batch)
        grant.last = self._reader.finished
        return grant

    def close(self) -> None:
        self._reader.close()
        metrics.moved("retrieve", self._moved_bytes, time.monotonic() - self._started)
        if self._publishing and not self._publishing.done():
            # To end a hand-off before it is published would make that fail.
            self._publishing.add_done_callback(lambda _: self._let_go())
        else:
            self._let_go()

    def _let_go(self) -> None:
        self._search.close()
        if self._ticket and not self._hand_off.keep:
            end_hand_off(self._parts, self._hand_off, self._digests)

    async def _await_ticket(self) -> None:
        """A ticket does not say which of its nodes has this shard, so wait on them all until one does."""
        parts, (here, elsewhere) = self._parts, _here_and_elsewhere(self._parts, self._hand_off.sources)
        keys = [want.key for want in self._wants]
        waits = [self._search.await_ticket(self._ticket, elsewhere, keys)] if elsewhere else []
        waits += [parts.hand_offs.wait(self._ticket, self._digests)] if here else []
        for wait in asyncio.as_completed([parts.tasks.spawn(one) for one in waits]):
            await wait
            if all(map(parts.loader.can_have, self._wants)):
                break
        self._reader.fill()

    async def _join_ticket(self, _: Sequence[bytes]) -> None:
        if self._publishing:
            await asyncio.wait([self._publishing])


def end_hand_off(parts: Parts, hand_off: pb.HandOff, digests: list[bytes]) -> None:
    ticket, (_, elsewhere) = check_ticket(hand_off.ticket), _here_and_elsewhere(parts, hand_off.sources)
    parts.hand_offs.end(ticket, digests)  # In any case: a ticket from a client that had no node names none.
    parts.finder.drop_ticket(ticket, elsewhere, digests)


def _here_and_elsewhere(parts: Parts, addresses: Sequence[str]) -> tuple[bool, list[str]]:
    """Whether this node is among them, and the others."""
    named, own = dict.fromkeys(addresses[:MAX_SHARDS]), (parts.address, "")
    return any(one in named for one in own), [one for one in named if one not in own]
