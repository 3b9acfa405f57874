"""Finds chunks on peers: the controller gives hints, and the holders confirm them and keep the chunks for a while."""

import asyncio
import secrets
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress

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

_SEARCH_S = 0.6 * LOOKUP_DEADLINE_S
# A peer that is too slow for a lookup may still be setting up its connection, so it has longer before it has failed.
_ANSWER_S = 2.0
_MORE_HOLDERS_S = 0.003
_MAX_HOLDERS = 16


@dataclass
class Search:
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
        self._searches: OrderedDict[Hashable, Search] = OrderedDict()

    @property
    def connected(self) -> bool:
        return self._reporter is not None and self._reporter.connected

    @property
    def disconnected(self) -> bool:
        """Whether the node has controllers and reaches none."""
        return self._reporter is not None and not self._reporter.connected

    async def search(self, digests: list[bytes], hashes: list[bytes], absent: Set[bytes], lease: Hashable) -> Search:
        """Look for the `absent` keys among these namespaces and hashes. Holders keep them until `release(lease)`."""
        if not self._reporter:
            return Search()
        deadline = time.monotonic() + _SEARCH_S
        useful: Counter[str] = Counter()
        for holding in await self._reporter.locate(digests, b"".join(hashes), _SEARCH_S * 2 / 3):
            keys = keys_in(digests[holding.namespace], compress(hashes, holding.tiers))
            useful[holding.address] += len(absent & set(keys))
        holders = self._reachable(address for address, _ in (+useful).most_common())
        asked = [peer for peer in holders if peer.usable][:_MAX_HOLDERS]
        search = await self._confirm(asked, digests, hashes, b"", absent, lease, deadline)
        search.failed |= not all(peer.usable for peer in holders)
        return search

    async def await_ticket(
        self, ticket: bytes, addresses: Iterable[str], digests: list[bytes], hashes: list[bytes], absent: Set[bytes],
        lease: Hashable,
    ) -> None:  # fmt: skip
        """Wait for a hand-off to be published on these nodes."""
        deadline = time.monotonic() + PUBLISH_WAIT_S
        await self._confirm(self._reachable(addresses), digests, hashes, ticket, absent, lease, deadline)

    def drop_ticket(self, ticket: bytes, addresses: Iterable[str], digests: Sequence[bytes]) -> None:
        for peer in self._reachable(addresses):
            self._tasks.spawn(_release(peer, ReleaseRequest(ticket=ticket, namespaces=digests)))

    def release(self, lease: Hashable) -> None:
        """Its owner needs neither the holders' chunks nor to know where they are."""
        self._sources.let_go(lease)
        self._end_search(lease)

    def expire(self) -> None:
        while self._searches and next(iter(self._searches.values())).expires_at <= time.monotonic():
            self._searches.popitem(last=False)
        self._sources.expire()

    def _end_search(self, lease: Hashable) -> None:
        if search := self._searches.pop(lease, None):
            search.released = True
            for peer in search.holders:
                self._tasks.spawn(_release(peer, ReleaseRequest(lease=search.lease)))

    def _reachable(self, addresses: Iterable[str]) -> list[Peer]:
        peers = []
        for address in addresses:
            with suppress(Error):
                peers.append(self._peers.get(address))
        return peers

    async def _confirm(
        self, peers: list[Peer], digests: list[bytes], hashes: list[bytes], ticket: bytes, absent: Set[bytes],
        lease: Hashable, deadline: float,
    ) -> Search:  # fmt: skip
        search = Search()
        if not peers:
            return search
        self._end_search(lease)
        self._searches[lease] = search
        self._sources.take_turn()
        request = LeaseRequest(
            protocol=PROTOCOL,
            node=self._node,
            lease=search.lease,
            namespaces=digests,
            hashes=b"".join(hashes),
            ticket=ticket,
        )
        waiting = {self._tasks.spawn(self._ask(peer, request, hashes, search)) for peer in peers}
        while waiting and (left_s := deadline - time.monotonic()) > 0:
            _, waiting = await asyncio.wait(waiting, timeout=left_s, return_when=asyncio.FIRST_COMPLETED)
            if absent <= search.found:
                deadline = min(deadline, time.monotonic() + _MORE_HOLDERS_S)
        search.failed |= bool(waiting)
        return search

    async def _ask(self, peer: Peer, request: LeaseRequest, hashes: list[bytes], search: Search) -> None:
        timeout_s = _ANSWER_S + (PUBLISH_WAIT_S if request.ticket else 0)
        try:
            response = await peer.ask(lambda stub: stub.Lease(request, timeout=timeout_s))
        except Error:
            search.failed = True
            return
        peer.name = response.node
        search.holders.append(peer)
        self._note(peer, request, response, hashes, search)
        if search.released:
            await _release(peer, ReleaseRequest(lease=search.lease))

    def _note(
        self, peer: Peer, request: LeaseRequest, response: LeaseResponse, hashes: list[bytes], search: Search
    ) -> None:
        for digest, stock in zip(request.namespaces, response.stock, strict=False):
            # A peer that means other tensors by this namespace has nothing for us.
            with suppress(Error):
                if stock.HasField("namespace") and self._catalog.learn(stock.namespace).digest == digest:
                    for key, tier in zip(keys_in(digest, hashes), stock.tiers, strict=False):
                        if tier:
                            self._sources.add(key, peer, tier)
                            search.found.add(key)
                        else:
                            self._sources.forget(key, peer)


async def _release(peer: Peer, request: ReleaseRequest) -> None:
    with suppress(Error):
        await peer.ask(lambda stub: stub.Release(request, timeout=_ANSWER_S))
