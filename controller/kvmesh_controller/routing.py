"""Which engine should take a request. No I/O: the controller and trace replay drive the same class."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

MAX_ROUTED_CHUNKS = 4096
"""A request is routed by this many of its leading chunks."""
PENDING_S = 10.0
"""How long a routed request stands in for the chunks that it will store."""

_MAX_REMEMBERED_CHUNKS = 1 << 17

_MAX_ENGINES = 1 << 14
_HALF_LIFE_S = 10.0
_DISK_COST, _PEER_COST = 0.1, 0.25
"""Of loading a token, against computing it."""
_FAMILIAR_SAVING = 0.5
"""Of a token that was once routed to an engine, and has since been evicted from its node. The engine may still have it,
and only that node's eviction policy can learn from its return."""
_REQUEST_TOKENS = 256
"""The load of a request beyond its tokens, so that short ones are spread too."""
_LOAD_COST = 0.01
"""Of a token of an engine's load, against computing one."""


class Candidate(NamedTuple):
    """An engine that could take a request."""

    engine: Hashable
    hashes: Sequence[Hashable]
    """The request's prefix hashes at this engine's chunk size. Empty to go by load alone."""
    chunk_tokens: int
    host_tokens: int = 0
    """This and the next two divide the leading tokens that the engine can load, by where they lie."""
    disk_tokens: int = 0
    peer_tokens: int = 0
    running_tokens: int = 0
    """Of the requests that it says it is running."""


class Ranked(NamedTuple):
    candidate: Candidate
    pending_tokens: int
    """Leading tokens beyond those on its node that requests just routed to it will bring there."""
    cost: float


class Router:
    """Ranks engines by the work that they would have left, plus a share of their load.

    Load is what an engine says it is running, plus what was lately routed to it, which it may not have seen yet.
    In a sum, a cached prefix buys an engine a bounded lead over the others, so a hot prefix spreads.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._sent_at: OrderedDict[tuple[Hashable, Hashable], float] = OrderedDict()
        self._routed: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def rank(self, candidates: Sequence[Candidate], tokens: int) -> list[Ranked]:
        """Best first, for a request of that many tokens. Changes no ranking that follows."""
        now = self._clock()
        return sorted((self._cost(one, tokens, now) for one in candidates), key=lambda one: one.cost)

    def routed(self, chosen: Ranked, tokens: int) -> None:
        """Count a request against the engine that it was sent to."""
        now, engine = self._clock(), chosen.candidate.engine
        self._routed[engine] = self._recent_tokens(engine, now) + tokens + _REQUEST_TOKENS, now
        self._routed.move_to_end(engine)
        # The tail goes in first, so that what is left of a prefix is always its head.
        for one in reversed(chosen.candidate.hashes[:MAX_ROUTED_CHUNKS]):
            self._sent_at[engine, one] = now
            self._sent_at.move_to_end((engine, one))
        while len(self._sent_at) > _MAX_REMEMBERED_CHUNKS:
            self._sent_at.popitem(last=False)
        if len(self._routed) > _MAX_ENGINES:
            self._routed.popitem(last=False)

    def _cost(self, candidate: Candidate, tokens: int, now: float) -> Ranked:
        engine, hashes, _, host, disk, from_peers, running = candidate
        local, pending, familiar = host + disk, 0, 0
        if hashes and (engine, hashes[0]) in self._sent_at:
            pending = max(self._tokens_sent(candidate, now - PENDING_S) - local, 0)
            from_peers = max(from_peers - pending, 0)
            familiar = max(self._tokens_sent(candidate, -math.inf) - local - pending - from_peers, 0)
        to_compute = tokens - local - pending - from_peers - _FAMILIAR_SAVING * familiar
        work = to_compute + _DISK_COST * disk + _PEER_COST * from_peers
        return Ranked(candidate, pending, work + _LOAD_COST * (running + self._recent_tokens(engine, now)))

    def _tokens_sent(self, candidate: Candidate, since: float) -> int:
        """The leading tokens that have been routed to this engine after that time."""
        engine, sent_at = candidate.engine, self._sent_at
        chunks = bisect_left(candidate.hashes, True, key=lambda one: sent_at.get((engine, one), since) <= since)
        return chunks * candidate.chunk_tokens

    def _recent_tokens(self, engine: Hashable, now: float) -> float:
        tokens, at = self._routed.get(engine, (0.0, now))
        return tokens * math.exp2((at - now) / _HALF_LIFE_S)
