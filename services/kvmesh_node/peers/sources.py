"""Which peers have lately said that they have a chunk, and which of them to fetch it from."""

import random
import time
from collections import OrderedDict
from collections.abc import Hashable, Set

from kvmesh_api.limits import LEASE_S, MAX_KEYS
from kvmesh_node.catalog import Want
from kvmesh_node.peers.directory import Peer

# A long prefix comes from its holders in stripes, so that they all send at once and its chunks arrive about in order.
_STRIPE_BYTES = 32 << 20


class Sources:
    def __init__(self) -> None:
        self._known: OrderedDict[bytes, tuple[float, dict[Peer, int]]] = OrderedDict()
        self._kept: dict[Hashable, Set[bytes]] = {}
        self._turn = random.getrandbits(16)

    def take_turn(self) -> None:
        """Send the next fetch to the next holder."""
        self._turn += 1

    def add(self, key: bytes, peer: Peer, tier: int) -> None:
        _, tiers = self._known.pop(key, (0.0, {}))
        tiers[peer] = tier
        self._known[key] = time.monotonic() + LEASE_S, tiers
        if len(self._known) > MAX_KEYS:
            self._known.popitem(last=False)

    def keep(self, owner: Hashable, keys: Set[bytes]) -> None:
        """Remember these keys' sources until `let_go`, since a long transfer outlasts what a lookup learned."""
        self._kept[owner] = keys

    def let_go(self, owner: Hashable) -> None:
        self._kept.pop(owner, None)

    def forget(self, key: bytes, peer: Peer) -> None:
        if key in self._known:
            self._known[key][1].pop(peer, None)

    def choose(self, want: Want) -> Peer | None:
        """Memory is preferred to disk, and a peer that has just failed is left out."""
        # A want without a tenant is a peer's own, and is served from this node or not at all.
        if want.key not in self._known or not want.tenant:
            return None
        usable = {peer: tier for peer, tier in self._known[want.key][1].items() if peer.usable}
        fastest = min(usable.values(), default=0)
        best = sorted((peer for peer, tier in usable.items() if tier == fastest), key=lambda peer: peer.address)
        stripe = want.position * want.space.chunk_bytes // _STRIPE_BYTES
        return best[(self._turn + stripe) % len(best)] if best else None

    def expire(self) -> None:
        now = time.monotonic()
        while self._known and next(iter(self._known.values()))[0] <= now:
            key, (_, tiers) = self._known.popitem(last=False)
            if any(key in keys for keys in self._kept.values()):
                self._known[key] = now + LEASE_S, tiers
