"""The engines that the gateway knows of. It goes on knowing them while the controllers, or their nodes, are away."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvmesh_api.v1.controller_pb2 import RankedEngine
from kvmesh_api.v1.model_pb2 import PREFILL

_REMEMBER_S = 3600.0
"""An engine drops off the controller's list when its node dies, though it still serves."""


@dataclass
class Fleet:
    """The engines that serve one model or adapter."""

    listed: list[RankedEngine] = field(default_factory=list)
    unlisted: list[RankedEngine] = field(default_factory=list)
    chunk_tokens: int = 0
    """Divides the chunk size of each."""
    adapter: str = ""
    has_prefiller: bool = False

    def add(self, name: str, engine: RankedEngine, listed: bool) -> None:
        (self.listed if listed else self.unlisted).append(engine)
        self.chunk_tokens = math.gcd(self.chunk_tokens, engine.status.model.chunk_tokens)
        self.adapter = engine.status.engine.adapters.get(name, "")
        self.has_prefiller |= listed and engine.status.engine.role == PREFILL


class Directory:
    def __init__(self) -> None:
        self.fleets: dict[str, Fleet] = {}
        """By served name."""
        self._seen: dict[str, tuple[RankedEngine, float]] = {}

    def update(self, listing: Iterable[RankedEngine]) -> None:
        now = time.monotonic()
        listed = {url_of(engine): (_copy(engine), now) for engine in listing if url_of(engine)}
        unlisted = {url: seen for url, seen in self._seen.items() if url not in listed and seen[1] > now - _REMEMBER_S}
        self._seen = unlisted | listed
        fleets: defaultdict[str, Fleet] = defaultdict(Fleet)
        for url, (engine, _) in self._seen.items():
            for name in (engine.status.model.name, *engine.status.engine.adapters):
                fleets[name].add(name, engine, url in listed)
        self.fleets = dict(fleets)

    def forget(self, url: str) -> None:
        """An engine that has failed is known from now on only if the controller lists it."""
        self._seen.pop(url, None)

    def names(self) -> list[str]:
        """Of the models and adapters on offer."""
        return sorted([name for name, fleet in self.fleets.items() if fleet.listed] or self.fleets)


def url_of(engine: RankedEngine) -> str:
    return engine.status.engine.url


def _copy(engine: RankedEngine) -> RankedEngine:
    """A part of a message keeps all of that message in memory."""
    return RankedEngine(status=engine.status, address=engine.address)
