"""Finds chunks on peers: the controller gives hints, and the holders confirm them and keep the chunks for a while."""

import asyncio
import secrets
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

from kvmesh_api.errors import Error
from kvmesh_api.limits import LOOKUP_DEADLINE_S, PROTOCOL
from kvmesh_api.v1.peer_pb2 import LeaseRequest, LeaseResponse, ReleaseRequest
from kvmesh_node.catalog import Catalog, keys_in
from kvmesh_node.membership.reporter import Reporter
from kvmesh_node.paths.hand_offs import PUBLISH_WAIT_S
from kvmesh_node.peers.directory import Directory, Peer
from kvmesh_node.peers.sources import Sources
from kvmesh_serving.tasks import Tasks

PEER_LEASE_S = 5.0
MAX_HOLDERS = 16

_SEARCH_S = 0.6 * LOOKUP_DEADLINE_S
# A peer that is too slow for a lookup may still be setting up its connection, so it has longer before it has failed.
_ANSWER_S = 2.0
_MORE_HOLDERS_S = 0.003


class Query(NamedTuple):
    """Look for the `absent` keys among these namespaces and hashes."""

    digests: Sequence[bytes]
    hashes: list[bytes]
    absent: Set[bytes]


@dataclass
class Findings:
    found: set[bytes] = field(default_factory=set)
    """Keys that a holder has confirmed."""
    failed: bool = False
    """Whether a holder did not answer."""
    lease: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    holders: list[Peer] = field(default_factory=list)
    released: bool = False
    expires_at: float = field(default_factory=lambda: time.monotonic() + PEER_LEASE_S)


class Finder:
    def __init__(
        self, node: str, reporter: Reporter | None, peers: Directory, sources: Sources, catalog: Catalog, tasks: Tasks
    ) -> None:
        self._node, self._reporter, self._peers = node, reporter, peers
        self._sources, self._catalog, self._tasks = sources, catalog, tasks
        self._leases: OrderedDict[Hashable, Findings] = OrderedDict()

    @property
    def connected(self) -> bool:
        return self._reporter is not None and self._reporter.connected

    @property
    def disconnected(self) -> bool:
        """Whether the node has controllers and reaches none."""
        return self._reporter is not None and not self._reporter.connected

    async def locate(self, query: Query, lease: Hashable) -> Findings:
        """Ask the holders that the controller knows of. They keep what they have until `release(lease)`."""
        if not self._reporter:
            return Findings()
        deadline = time.monotonic() + _SEARCH_S
        useful: Counter[str] = Counter()
        for holding in await self._reporter.locate(query.digests, b"".join(query.hashes), _SEARCH_S * 2 / 3):
            keys = keys_in(query.digests[holding.namespace], compress(query.hashes, holding.tiers))
            useful[holding.address] += len(query.absent & set(keys))
        return await self._ask_usable([address for address, _ in (+useful).most_common()], query, lease, deadline)

    async def confirm(self, addresses: Iterable[str], query: Query, lease: Hashable) -> Findings:
        """As `locate`, for holders that are known already."""
        return await self._ask_usable(addresses, query, lease, time.monotonic() + _SEARCH_S)

    async def await_ticket(self, ticket: bytes, addresses: Iterable[str], query: Query, lease: Hashable) -> None:
        """Wait for a hand-off to be published on these nodes."""
        await self._ask_all(self._reachable(addresses), query, ticket, lease, time.monotonic() + PUBLISH_WAIT_S)

    def drop_ticket(self, ticket: bytes, addresses: Iterable[str], digests: Sequence[bytes]) -> None:
        for peer in self._reachable(addresses):
            self._tasks.spawn(_release(peer, ReleaseRequest(ticket=ticket, namespaces=digests)))

    def release(self, lease: Hashable) -> None:
        if findings := self._leases.pop(lease, None):
            findings.released = True
            for peer in findings.holders:
                self._tasks.spawn(_release(peer, ReleaseRequest(lease=findings.lease)))

    def expire(self) -> None:
        while self._leases and next(iter(self._leases.values())).expires_at <= time.monotonic():
            self._leases.popitem(last=False)
        self._sources.expire()

    def _reachable(self, addresses: Iterable[str]) -> list[Peer]:
        peers = []
        for address in addresses:
            with suppress(Error):
                peers.append(self._peers.get(address))
        return peers

    async def _ask_usable(self, addresses: Iterable[str], query: Query, lease: Hashable, deadline: float) -> Findings:
        holders = self._reachable(addresses)
        asked = [peer for peer in holders if peer.usable][:MAX_HOLDERS]
        findings = await self._ask_all(asked, query, b"", lease, deadline)
        findings.failed |= not all(peer.usable for peer in holders)
        return findings

    async def _ask_all(
        self, peers: list[Peer], query: Query, ticket: bytes, lease: Hashable, deadline: float
    ) -> Findings:
        findings = Findings()
        if not peers:
            return findings
        self.release(lease)
        self._leases[lease] = findings
        self._sources.take_turn()
        request = LeaseRequest(
            protocol=PROTOCOL,
            node=self._node,
            lease=findings.lease,
            namespaces=query.digests,
            hashes=b"".join(query.hashes),
            ticket=ticket,
        )
        waiting = {self._tasks.spawn(self._ask(peer, request, query.hashes, findings)) for peer in peers}
        while waiting and (left_s := deadline - time.monotonic()) > 0:
            _, waiting = await asyncio.wait(waiting, timeout=left_s, return_when=asyncio.FIRST_COMPLETED)
            if query.absent <= findings.found:
                deadline = min(deadline, time.monotonic() + _MORE_HOLDERS_S)
        findings.failed |= bool(waiting)
        return findings

    async def _ask(self, peer: Peer, request: LeaseRequest, hashes: list[bytes], findings: Findings) -> None:
        timeout_s = _ANSWER_S + (PUBLISH_WAIT_S if request.ticket else 0)
        try:
            response = await peer.ask(lambda stub: stub.Lease(request, timeout=timeout_s))
        except Error:
            findings.failed = True
            return
        peer.name = response.node
        findings.holders.append(peer)
        self._note(peer, request, response, hashes, findings)
        if findings.released:
            await _release(peer, ReleaseRequest(lease=findings.lease))

    def _note(
        self, peer: Peer, request: LeaseRequest, response: LeaseResponse, hashes: list[bytes], findings: Findings
    ) -> None:
        for digest, stock in zip(request.namespaces, response.stock, strict=False):
            # A peer that means other tensors by this namespace has nothing for us.
            with suppress(Error):
                if stock.HasField("namespace") and self._catalog.learn(stock.namespace).digest == digest:
                    for key, tier in zip(keys_in(digest, hashes), stock.tiers, strict=False):
                        if tier:
                            self._sources.add(key, peer, tier)
                            findings.found.add(key)
                        else:
                            self._sources.forget(key, peer)


async def _release(peer: Peer, request: ReleaseRequest) -> None:
    with suppress(Error):
        await peer.ask(lambda stub: stub.Release(request, timeout=_ANSWER_S))
