"""The engines that the gateway knows of. It goes on knowing them while the controllers, or their nodes, are away."""

import time
from collections.abc import Iterable

from kvmesh_api.v1.controller_pb2 import RankedEngine

_REMEMBER_S = 3600.0
"""An engine drops off the controller's list when its node dies, though it still serves."""


class Directory:
    def __init__(self) -> None:
        self._engines: dict[str, tuple[RankedEngine, float]] = {}
        self._listed: dict[str, list[RankedEngine]] = {}
        self._unlisted: dict[str, list[RankedEngine]] = {}

    def update(self, listing: Iterable[RankedEngine]) -> None:
        now = time.monotonic()
        listed = {url_of(engine): _copy(engine) for engine in listing if url_of(engine)}
        unlisted = {
            url: seen for url, seen in self._engines.items() if url not in listed and seen[1] > now - _REMEMBER_S
        }
        self._engines = unlisted | {url: (engine, now) for url, engine in listed.items()}
        self._listed = _by_name(listed.values())
        self._unlisted = _by_name(engine for engine, _ in unlisted.values())

    def forget(self, url: str) -> None:
        """An engine that has failed is known from now on only if the controller lists it."""
        self._engines.pop(url, None)

    def names(self) -> list[str]:
        """Of the models and adapters on offer."""
        return sorted(self._listed or self._unlisted)

    def listed(self, name: str) -> list[RankedEngine]:
        return self._listed.get(name, [])

    def unlisted(self, name: str) -> list[RankedEngine]:
        return self._unlisted.get(name, [])


def url_of(engine: RankedEngine) -> str:
    return engine.status.engine.url


def _by_name(engines: Iterable[RankedEngine]) -> dict[str, list[RankedEngine]]:
    by_name: dict[str, list[RankedEngine]] = {}
    for engine in engines:
        for name in (engine.status.model.name, *engine.status.engine.adapters):
            by_name.setdefault(name, []).append(engine)
    return by_name


def _copy(engine: RankedEngine) -> RankedEngine:
    """A part of a message keeps all of that message in memory."""
    return RankedEngine(status=engine.status, address=engine.address)
