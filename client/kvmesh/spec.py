"""What a caller says about its model and its engine, checked and put in the node's terms."""

import hashlib
import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from operator import index
from typing import Literal

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.keys import check_model
from kvmesh_api.limits import CHUNK_TOKENS, MAX_NAME_BYTES, MAX_SHARDS, MAX_TOKENS, MAX_TTL_S, check_name
from kvmesh_api.v1 import model_pb2 as pb

RoleName = Literal["both", "prefill", "decode"]

_ROLES: dict[RoleName, "pb.Role.ValueType"] = {"both": pb.BOTH, "prefill": pb.PREFILL, "decode": pb.DECODE}


@dataclass(frozen=True)
class Group:
    """Layers that are paged together, by name or by position in a list of tensors."""

    name: str
    layers: Sequence[str | int] = ()
    block_tokens: int | None = None
    window_tokens: int | None = None
    state: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Collection) or isinstance(self.layers, str):
            raise InvalidRequest(f"a group's layers must be a list of names or positions, not {self.layers!r}")


@dataclass(frozen=True)
class Engine:
    """An engine as routers see it. Its ranks and its scheduler give the same id."""

    id: str = field(default_factory=lambda: f"engine-{secrets.token_hex(6)}")
    role: RoleName = "both"
    url: str = ""
    adapters: Mapping[str, str] = field(default_factory=dict)
    """Fingerprints, by served name."""
    total_blocks: int = 0

    def __post_init__(self) -> None:
        check_name("the engine's id", self.id, required=True)
        if not isinstance(self.adapters, Mapping):
            raise InvalidRequest(f"adapters must be a dict of fingerprints by name, not {type(self.adapters).__name__}")
        for text in (self.url, *self.adapters, *self.adapters.values()):
            check_name("an engine's url, adapter or fingerprint", text)
        whole("total_blocks", self.total_blocks, 0, 1 << 32)
        if self.role not in tuple(_ROLES):
            raise InvalidRequest(f"the role is {self.role!r}; give 'prefill', 'decode' or 'both'")

    def message(self) -> pb.Engine:
        role = _ROLES[self.role]
        return pb.Engine(id=self.id, role=role, url=self.url, adapters=self.adapters, total_blocks=self.total_blocks)


def engine_of(engine: Engine | str | None) -> Engine:
    return engine if isinstance(engine, Engine) else Engine() if engine is None else Engine(engine)


def role_name(role: int) -> RoleName:
    return next((name for name, number in _ROLES.items() if number == role), "both")


def describe_model(
    *,
    model: str,
    weights: str,
    variant: str,
    dtype: str,
    layout: str,
    block_tokens: int,
    chunk_tokens: int | None,
    world: int,
    groups: Sequence[Group] | None,
) -> pb.Model:
    for what, text in {"model": model, "weights": weights, "variant": variant, "layout": layout}.items():
        check_name(what, text, required=what != "variant")
    layer_groups = describe_groups(groups, block_tokens)
    if chunk_tokens is None:
        blocks = math.lcm(*(group.block_tokens for group in layer_groups))
        chunk_tokens = -(-CHUNK_TOKENS // blocks) * blocks
    spec = pb.Model(
        name=model,
        weights=weights,
        variant=variant,
        dtype=dtype,
        layout=layout,
        chunk_tokens=whole("chunk_tokens", chunk_tokens, 1, MAX_TOKENS),
        world=whole("the number of shards", world, 1, MAX_SHARDS),
        groups=layer_groups,
    )
    check_model(spec)
    return spec


def describe_groups(groups: Sequence[Group] | None, block_tokens: int) -> list[pb.LayerGroup]:
    whole("block_tokens", block_tokens, 1, MAX_TOKENS)
    groups = [Group("")] if groups is None else groups
    if not isinstance(groups, Sequence) or not groups or not all(isinstance(group, Group) for group in groups):
        raise InvalidRequest("groups must be a list of kvmesh.Group")
    if len({check_name("a layer group's name", group.name) for group in groups}) < len(groups):
        raise InvalidRequest(f"the layer groups {[group.name for group in groups]} need distinct names")
    return [
        pb.LayerGroup(
            name=group.name,
            block_tokens=whole("a group's block_tokens", group.block_tokens or block_tokens, 1, MAX_TOKENS),
            window_tokens=whole("window_tokens", group.window_tokens or 0, 0, (1 << 32) - 1),
            state=bool(group.state),
        )
        for group in groups
    ]


def shortened(text: str) -> str:
    """A description that fits a name's limit, and still differs whenever the whole of it does."""
    if len(text.encode()) <= MAX_NAME_BYTES:
        return text
    return f"{text[:200]}... {hashlib.sha256(text.encode()).hexdigest()[:32]}"


def seconds(what: str, value: object) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= MAX_TTL_S):
        raise InvalidRequest(f"{what} is {value!r}; give 0 to {MAX_TTL_S:.0f} seconds")
    return float(value)


def whole(what: str, value: int, lowest: int, highest: int) -> int:
    try:
        if lowest <= index(value) <= highest:
            return index(value)
    except TypeError:
        pass
    raise InvalidRequest(f"{what} is {value!r}; give a whole number from {lowest} to {highest}")
