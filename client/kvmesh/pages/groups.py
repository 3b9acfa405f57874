"""Sorts an engine's tensors into layer groups, and checks them against what the caller said of them."""

import bisect
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from kvmesh.spec import Group, whole
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import check_name
from kvmesh_api.v1 import model_pb2 as pb
from kvmesh_ops.copier import copier_for
from kvmesh_ops.layers import Layer
from kvmesh_ops.planes import planes_of

Tensors: TypeAlias = Sequence[Any] | Mapping[str, Any]
BlockAxis: TypeAlias = int | Mapping[str, int]
TokenAxis: TypeAlias = int | Literal["auto"] | Mapping[str, int | None] | None


class _Named(NamedTuple):
    position: int
    name: str
    tensor: Any


class PagedGroup:
    """One layer group's tensors."""

    def __init__(self, spec: pb.LayerGroup, layers: list[_Named], block_axis: BlockAxis, token_axis: TokenAxis) -> None:
        self.spec = spec
        self.names = [layer.name for layer in layers]
        self._positions = [layer.position for layer in layers]
        block_axes = [whole("block_axis", _of_layer("block_axis", block_axis, name), -64, 64) for name in self.names]
        try:
            self.planes = planes_of([layer.tensor for layer in layers], block_axes)
            self.copier = copier_for(self.planes)
        except ValueError as error:
            raise InvalidRequest(f"layer group {spec.name!r}: {error}" if spec.name else str(error)) from None
        # For each layer, where the token axis lies among a block's axes. None if only whole blocks make sense.
        self.token_axes = [
            None
            if spec.state
            else _token_axis(name, layer, _of_layer("token_axis", token_axis, name), spec.block_tokens)
            for name, layer in zip(self.names, self.planes.layers, strict=True)
        ]

    def blocks_in_a_chunk(self, chunk_tokens: int) -> int:
        return 1 if self.spec.state else chunk_tokens // self.spec.block_tokens

    def among(self, positions: range) -> range:
        """Those of this group's layers that have these positions among all the layers."""
        return range(*(bisect.bisect_left(self._positions, end) for end in (positions.start, positions.stop)))

    @property
    def signature(self) -> str:
        """All about the tensors that decides where a byte of KV lies in a chunk."""
        axes = self.token_axes[:1] if len(set(self.token_axes)) == 1 else self.token_axes
        text = f"{self.planes.signature} token_axis={','.join(map(str, axes))}"
        # Names count only if they say more than the layers' order does, so that a list and a dict can share.
        if all(_numbers(name)[:1] == [position] for position, name in enumerate(self.names)):
            return text
        return f"{text} names={hashlib.sha256(repr(self.names).encode()).hexdigest()[:16]}"

    def describe(self) -> list[pb.Layer]:
        return [
            pb.Layer(name=name, shape=layer.tensor.shape, dtype=layer.dtype, device=layer.device, group=self.spec.name)
            for name, layer in zip(self.names, self.planes.layers, strict=True)
        ]


def paged_groups(
    tensors: Tensors,
    groups: Sequence[Group] | None,
    specs: Sequence[pb.LayerGroup],
    block_axis: BlockAxis,
    token_axis: TokenAxis,
) -> list[PagedGroup]:
    layers = _in_order(tensors)
    members = [[layer.name for layer in layers]] if groups is None else [list(map(str, g.layers)) for g in groups]
    named, given = sorted(name for names in members for name in names), sorted(layer.name for layer in layers)
    if named != given:
        odd = sorted(set(named) ^ set(given)) or [name for name in given if named.count(name) > 1]
        raise InvalidRequest(f"each tensor must be in exactly one layer group, and {odd[:5]} are not")
    paged = [
        PagedGroup(spec, [layer for layer in layers if layer.name in names], block_axis, token_axis)
        for spec, names in zip(specs, map(set, members), strict=True)
    ]
    if len(devices := {group.planes.device for group in paged if group.names}) > 1:
        raise InvalidRequest(f"the tensors lie on {sorted(devices)}; register each device's as a shard of its own")
    return paged


def _in_order(tensors: Tensors) -> list[_Named]:
    """A dict is taken in the natural order of its names, so that the order of its entries does not matter."""
    if isinstance(tensors, list | tuple):
        tensors = {str(position): tensor for position, tensor in enumerate(tensors)}
    if not isinstance(tensors, Mapping) or not tensors:
        raise InvalidRequest("tensors must be a list of one or more tensors, or a dict of them by layer name")
    for name in tensors:
        check_name("a layer's name", name)
    names = sorted(tensors, key=lambda name: (_numbers(name), name))
    return [_Named(position, name, tensors[name]) for position, name in enumerate(names)]


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]+", name)]


def _of_layer(what: str, setting: Any, name: str) -> Any:
    if not isinstance(setting, Mapping):
        return setting
    by_name = {str(layer): value for layer, value in setting.items()}
    if name not in by_name:
        raise InvalidRequest(f"{what} has no entry for layer {name!r}")
    return by_name[name]


def _token_axis(name: str, layer: Layer, given: Any, block_tokens: int) -> int | None:
    shape = tuple(layer.tensor.shape)
    others = [axis for axis in range(len(shape)) if axis != layer.block_axis]
    fitting = [axis for axis in others if shape[axis] == block_tokens]
    if given is None or (given == "auto" and block_tokens == 1):
        return None
    if given != "auto":
        axis = whole("token_axis", given, -len(shape), len(shape) - 1) % len(shape)
        fitting = [axis] if axis in fitting else []
    if not fitting:
        raise InvalidRequest(
            f"layer {name!r} has the shape {shape}, with blocks on axis {layer.block_axis}, and "
            f"{'no other axis is' if given == 'auto' else f'axis {given} is not'} block_tokens={block_tokens} long; "
            "check block_tokens, block_axis and token_axis, or give token_axis=None for a packed layout"
        )
    return others.index(fitting[0]) if len(fitting) == 1 else None
