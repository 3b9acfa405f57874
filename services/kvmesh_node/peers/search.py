"""One reader's search of the peers for the chunks that this node lacks."""

from collections.abc import Iterable, Sequence

from kvmesh_api.keys import NAMESPACE_BYTES
from kvmesh_node.parts import Parts
from kvmesh_node.peers.finder import Query


class Search:
    """Until it is closed, holders keep what they have confirmed, and this node remembers which of them has what."""

    def __init__(self, parts: Parts, digests: Sequence[bytes], hashes: list[bytes]) -> None:
        self._parts, self._digests, self._hashes = parts, digests, hashes

    async def ask_controller(self, keys: Iterable[bytes]) -> None:
        if query := self._query(keys):
            await self._parts.finder.locate(query, self)

    async def ask(self, addresses: Sequence[str], keys: Iterable[bytes]) -> None:
        if addresses and (query := self._query(keys)):
            await self._parts.finder.confirm(addresses, query, self)

    async def await_ticket(self, ticket: bytes, addresses: Sequence[str], keys: Iterable[bytes]) -> None:
        """Wait for a hand-off to be published on these nodes, even if none of its chunks need travel."""
        query = self._query(keys) or Query(self._digests, [], set())
        await self._parts.finder.await_ticket(ticket, addresses, query, self)

    def close(self) -> None:
        self._parts.sources.let_go(self)
        self._parts.finder.release(self)

    def _query(self, keys: Iterable[bytes]) -> Query | None:
        """None if this node has them all."""
        if not (absent := {key for key in keys if not self._parts.tiers.has(key)}):
            return None
        self._parts.sources.keep(self, absent)
        hashes = {key[NAMESPACE_BYTES:] for key in absent}
        first = next(position for position, one in enumerate(self._hashes) if one in hashes)
        return Query(self._digests, self._hashes[first:], absent)
