"""The default policy: evict the chunk that is expected to earn the fewest hits for the time it stays.

Keys of one kind that were last used in one tick form a cohort. The model ranks the cohorts, whose number is bounded,
and within a cohort the least recently used chunk goes first. Keys that are not cached stay in their cohorts as ghosts,
so the model also learns about uses that come too late for the cache.
"""

import heapq
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple, TypeVar, cast

from kvmesh_api.limits import LEASE_S
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.core.kinds import UNANNOUNCED, Kind, new_kind, reused_kind
from kvmesh_node.core.queue import Queue
from kvmesh_node.core.reuse import ReuseModel

TICKS_PER_CAPACITY = 16
"""A tick passes each time this share of the tier has been written, so the policy's time scales with the tier."""
GHOSTS_PER_CHUNK = 16
MIN_GHOSTS, MAX_GHOSTS = 1 << 12, 1 << 18

_Value = TypeVar("_Value")


class _Cohort(Queue):
    __slots__ = ("kind", "ranked", "tick")

    def __init__(self, kind: Kind, tick: int) -> None:
        super().__init__()
        self.kind = kind
        self.tick = tick
        self.ranked = False


class _Request(NamedTuple):
    turn: int
    kind: Kind
    open_until: float
    """Until it is stored or this time passes, another lookup of it is the same request asking again."""


class Density:
    def __init__(self, cached: Mapping[bytes, Chunk], capacity_bytes: int, clock: Callable[[], float]) -> None:
        self.ghosts: dict[bytes, _Cohort] = {}
        self.requests: dict[bytes, _Request] = {}
        """Recent requests, by their last key."""
        self._cached = cached
        self._clock = clock
        self._model = ReuseModel()
        self._tick_bytes = max(1, capacity_bytes // TICKS_PER_CAPACITY)
        self._written_bytes = 0
        self._previous_tick = 0
        self._newest: dict[Kind, _Cohort] = {}
        self._ranking: list[tuple[float, int, Kind, _Cohort]] = []  # A heap.

    def looked_up(self, keys: Sequence[bytes]) -> None:
        request = self.requests.get(keys[-1]) if keys else None
        if not (request and self._clock() < request.open_until):
            self._observe(keys, looking=True)

    def storing(self, keys: Sequence[bytes]) -> None:
        self._observe(keys, looking=False)

    def add(self, chunk: Chunk) -> None:
        self._written_bytes += chunk.size_bytes
        cohort = self.ghosts.pop(chunk.key, None)
        if cohort is None:
            cohort = self._cohort(UNANNOUNCED)
            self._model.enter(cohort.kind, 1)
        chunk.queue = cohort
        cohort.chunks[chunk] = None
        if not cohort.ranked:
            self._rank(cohort)

    def discard(self, chunk: Chunk) -> None:
        chunk.queue.discard(chunk)
        self.ghosts[chunk.key] = cast(_Cohort, chunk.queue)
        if len(self.ghosts) > MAX_GHOSTS:
            self._forget()

    def restore(self, chunk: Chunk) -> None:
        chunk.queue.restore(chunk)
        self._rank(cast(_Cohort, chunk.queue))

    def victim(self) -> Chunk | None:
        while self._ranking:
            cohort = self._ranking[0][-1]
            if chunk := cohort.victim():
                return chunk
            heapq.heappop(self._ranking)
            cohort.ranked = False
            cohort.chunks.clear()  # Gives its table back, since ghosts may keep the cohort for long.
        return None

    def _observe(self, keys: Sequence[bytes], *, looking: bool) -> None:
        """Move a request's keys to this tick's cohorts. Only a lookup counts as a use."""
        if not keys:
            return
        self._advance()
        chunks = list(map(self._cached.get, keys))
        ghost = self.ghosts.get
        cohorts = [chunk.queue if chunk else ghost(key) for key, chunk in zip(keys, chunks, strict=True)]
        runs = [(cast(_Cohort | None, cohort), len(list(run))) for cohort, run in groupby(cohorts)]
        known = len(keys) - (runs[-1][1] if runs[-1][0] is None else 0)
        request = self._request(keys, known, looking)
        start = 0
        for old, count in runs:
            end = start + count
            kind = request.kind if old is None else reused_kind(old.kind, request.kind) if looking else old.kind
            self._move(keys[start:end], chunks[start:end], old, self._cohort(kind), used=looking)
            start = end
        self._forget()

    def _request(self, keys: Sequence[bytes], known: int, looking: bool) -> _Request:
        """Note a request of which we have seen the first `known` keys before."""
        earlier = self.requests.pop(keys[known - 1], None) if known else None
        if earlier and not looking:
            request = earlier._replace(open_until=0.0)
        else:
            turn = earlier.turn + 1 if earlier else 0
            request = _Request(turn, new_kind(turn, len(keys) - known), looking * (self._clock() + LEASE_S))
        if looking or earlier or known < len(keys):  # Otherwise it is one step of a store that is under way.
            self.requests[keys[-1]] = request
        return request

    def _move(
        self, keys: Sequence[bytes], chunks: list[Chunk | None], old: _Cohort | None, new: _Cohort, *, used: bool
    ) -> None:
        if old is new and not used:
            return
        if old:
            self._model.leave(old.kind, old.tick, len(keys), used=used)
        self._model.enter(new.kind, len(keys))
        ghosts, order = self.ghosts, new.chunks
        for key, chunk in zip(keys, chunks, strict=True):
            if chunk:
                chunk.queue.chunks.pop(chunk, None)
                chunk.queue = new
                if not chunk.children:  # A parent joins the queue when its last child goes.
                    order[chunk] = None
            else:
                ghosts.pop(key, None)
                ghosts[key] = new
        self._rank(new)

    def _cohort(self, kind: Kind) -> _Cohort:
        if kind not in self._newest:
            self._newest[kind] = _Cohort(kind, self._model.tick)
        return self._newest[kind]

    def _rank(self, cohort: _Cohort) -> None:
        if cohort.chunks and not cohort.ranked:
            cohort.ranked = True
            # What has only just come goes last: its reader, or the other shards of its prompt, may be on their way.
            new = cohort.tick >= self._previous_tick
            worth = math.inf if new else self._model.worth(cohort.kind, cohort.tick)
            heapq.heappush(self._ranking, (worth, cohort.tick, cohort.kind, cohort))

    def _advance(self) -> None:
        ticks, self._written_bytes = divmod(self._written_bytes, self._tick_bytes)
        if not ticks:
            return
        self._previous_tick = self._model.tick
        self._model.advance(ticks)
        self._newest = {}
        cohorts, self._ranking = [entry[-1] for entry in self._ranking], []
        for cohort in cohorts:
            if sys.getsizeof(cohort.chunks) > 512 * (len(cohort.chunks) + 1):  # A dict never shrinks by itself.
                cohort.chunks = OrderedDict(cohort.chunks)
            cohort.ranked = False
            self._rank(cohort)

    def _forget(self) -> None:
        limit = min(max(GHOSTS_PER_CHUNK * len(self._cached), MIN_GHOSTS), MAX_GHOSTS)
        if len(self.ghosts) > limit:
            for cohort, count in Counter(_trim(self.ghosts, limit)).items():
                self._model.leave(cohort.kind, cohort.tick, count, used=False)
        if len(self.requests) > limit // 4:
            _trim(self.requests, limit // 4)


def _trim(entries: dict[bytes, _Value], limit: int) -> list[_Value]:
    """Drop the oldest entries, down to a little under the limit."""
    return list(map(entries.pop, list(islice(entries, len(entries) - limit + limit // 32))))
