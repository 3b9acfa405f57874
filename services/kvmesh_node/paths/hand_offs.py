"""KV that a prefill engine has published, and that is kept until a decode engine has pulled it."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import TICKET_BYTES
from kvmesh_node.catalog import Space
from kvmesh_node.tiers.tiers import Tiers
from kvmesh_node.waiting import Signal

PUBLISH_WAIT_S = 3.0
"""How long a pull waits for its KV to be published."""

_MAX_SETTLED = 1 << 16


class HandOffs:
    """A hand-off is a lease for each namespace, named by the ticket. It outlives the engine that published it."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        # Those that were published or have ended, so that nobody waits for them.
        self._settled: OrderedDict[tuple[bytes, bytes], None] = OrderedDict()
        self._changed = Signal()

    def keep(self, ticket: bytes, space: Space, keys: Sequence[bytes], ttl_s: float) -> bool:
        """Add to a hand-off that is being published. False if it has ended, or its chunks may not be leased."""
        lease, leases = (ticket, space.digest), self._tiers.leases
        if lease in self._settled and lease not in leases:
            return False
        chunks = self._tiers.in_host(keys)
        return leases.grant(lease, chunks, ttl_s) == len(chunks)

    def published(self, ticket: bytes, digests: Iterable[bytes]) -> None:
        for digest in digests:
            self._settled[ticket, digest] = None
        while len(self._settled) > _MAX_SETTLED:
            self._settled.popitem(last=False)
        self._changed.notify()

    def end(self, ticket: bytes, digests: Iterable[bytes]) -> None:
        """Its whole chunks stay as ordinary cache."""
        known = [digest for digest in digests if self._tiers.catalog.get(digest)]
        for digest in known:
            self._tiers.end_lease((ticket, digest))
        self.published(ticket, known)

    async def wait(self, ticket: bytes, digests: Sequence[bytes]) -> None:
        """Return once there is no point in waiting for these namespaces' KV any longer."""
        deadline = time.monotonic() + PUBLISH_WAIT_S
        while any(self._may_come(ticket, digest) for digest in digests) and await self._changed.wait(deadline):
            pass

    def _may_come(self, ticket: bytes, digest: bytes) -> bool:
        space = self._tiers.catalog.get(digest)
        return bool(space and space.registrations) and (ticket, digest) not in self._settled


def check_ticket(ticket: bytes) -> bytes:
    if len(ticket) != TICKET_BYTES:
        raise InvalidRequest(f"the ticket's id has {len(ticket)} bytes; it must have {TICKET_BYTES}")
    return ticket
