"""The engines that are attached to a node, and how busy each is."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvmesh_api.errors import InvalidRequest, NotFound
from kvmesh_api.limits import MAX_TOKENS, check_name
from kvmesh_api.v1.cache_pb2 import Allocation
from kvmesh_api.v1.model_pb2 import BOTH, DECODE, PREFILL, Engine, EngineStatus, Layer, Role
from kvmesh_node.catalog import Space
from kvmesh_node.paths.lookups import Shape

if TYPE_CHECKING:
    from kvmesh_node.sessions.session import Session

_MAX_REQUESTS = 1 << 14
_MAX_ADAPTERS = 1024


class Load:
    """The blocks and tokens of an engine's running requests. Requests that share a prefix share its blocks."""

    def __init__(self) -> None:
        self.tokens: Counter[str] = Counter()
        self.users_by_block: Counter[int] = Counter()
        self._blocks: dict[str, set[int]] = {}
        self._entries = 0

    def apply(self, allocation: Allocation) -> None:
        request = allocation.request
        check_name("a request id", request)
        if allocation.finished:
            self._finish(request)
            return
        blocks = self._blocks.setdefault(request, set())
        new = set(allocation.block_ids) - blocks
        blocks |= new
        self._entries += len(new)
        self.users_by_block.update(new)
        self.tokens[request] += allocation.tokens
        while len(self._blocks) > _MAX_REQUESTS or self._entries > MAX_TOKENS:
            self._finish(next(iter(self._blocks)))

    def _finish(self, request: str) -> None:
        del self.tokens[request]
        blocks = self._blocks.pop(request, set())
        self._entries -= len(blocks)
        for block in blocks:
            self.users_by_block[block] -= 1
            if not self.users_by_block[block]:
                del self.users_by_block[block]


@dataclass(eq=False)
class Registration:
    """One shard's tensors, or a scheduler's view, which has no spaces."""

    session: "Session"
    cache: int
    shape: Shape
    spaces: list[Space]
    engine: Engine
    layers: list[Layer]
    device: str
    load: Load = field(default_factory=Load)

    @property
    def rank(self) -> int:
        return self.spaces[0].namespace.rank


class Engines:
    """`on_change(urgent)` is told of every change. Only a change of load is not urgent."""

    def __init__(self, on_change: Callable[[bool], None]) -> None:
        self._on_change = on_change
        self._registrations: dict[Registration, None] = {}

    def __iter__(self) -> Iterator[Registration]:
        return iter(self._registrations)

    def add(self, registration: Registration) -> None:
        self._registrations[registration] = None
        for space in registration.spaces:
            space.registrations += 1
        self._on_change(True)

    def remove(self, registration: Registration) -> None:
        del self._registrations[registration]
        for space in registration.spaces:
            space.registrations -= 1
        self._on_change(True)

    def report(self, registration: Registration, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            registration.load.apply(allocation)
        self._on_change(False)

    def of(self, engine_id: str) -> list[Registration]:
        if found := [registration for registration in self if registration.engine.id == engine_id]:
            return found
        attached = ", ".join(sorted({repr(registration.engine.id) for registration in self})[:20])
        raise NotFound(f"engine {engine_id[:200]!r} is not attached to this node; attached: {attached or 'none'}")

    def switch_role(self, engine_id: str, role: "Role.ValueType") -> "Role.ValueType":
        """Returns the role that it had. Hand-offs do not depend on roles, so those in flight finish."""
        _check_role(role)
        registrations = self.of(engine_id)
        previous = registrations[0].engine.role
        for registration in registrations:
            registration.engine.role = role
            registration.session.notify(roles={registration.cache: role})
        self._on_change(True)
        return previous

    def statuses(self) -> list[EngineStatus]:
        """One for each engine and model. Where its parts differ, the scheduler's word counts."""
        merged: dict[tuple[str, bytes], EngineStatus] = {}
        for one in sorted(self, key=lambda registration: not registration.spaces):
            status = merged.setdefault((one.engine.id, one.shape.digests[0]), EngineStatus(model=one.shape.model))
            status.engine.MergeFrom(one.engine)
            if one.spaces and one.rank not in status.ranks:
                status.ranks.append(one.rank)
            status.requests += len(one.load.tokens)
            status.tokens += one.load.tokens.total()
            status.used_blocks += len(one.load.users_by_block)
        return list(merged.values())


def check_engine(engine: Engine) -> None:
    check_name("the engine's id", engine.id, required=True)
    check_name("the engine's url", engine.url)
    _check_role(engine.role)
    if len(engine.adapters) > _MAX_ADAPTERS:
        raise InvalidRequest(f"the engine has {len(engine.adapters)} adapters; the limit is {_MAX_ADAPTERS}")
    for text in (*engine.adapters, *engine.adapters.values()):
        check_name("an adapter's name or fingerprint", text)


def _check_role(role: int) -> None:
    if role not in (BOTH, PREFILL, DECODE):
        raise InvalidRequest("the role must be PREFILL, DECODE or BOTH")
