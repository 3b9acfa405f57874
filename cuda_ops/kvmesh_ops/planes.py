"""An engine's paged KV, whatever its layout, as the one description that copies use."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvmesh_ops.layers import Layer, layer_of

_MAX_SIGNATURE_BYTES = 160
_MAX_OVERLAP_WORK = 10_000


class Planes:
    """A chunk's bytes are its runs: plane by plane, and block by block within each. Keeps its tensors alive."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = tuple(layers)
        self.blocks = layers[0].blocks if layers else 0
        self.device = layers[0].device if layers else "cpu"
        self.block_bytes = sum(layer.block_bytes for layer in layers)
        self.dtype = "+".join(dict.fromkeys(layer.dtype for layer in layers))
        self.signature = _signature(layers)
        # For each layer, the bytes of a block that lie in the layers before it.
        self.starts_bytes = (0, *itertools.accumulate(layer.block_bytes for layer in layers))

    def checked(self, block_ids: ArrayLike, lowest: int = 0) -> NDArray[np.int64]:
        ids = np.asarray(block_ids, np.int64)
        if ids.size and not lowest <= ids.min() <= ids.max() < self.blocks:
            raise ValueError(f"block ids run from {ids.min()} to {ids.max()}, but there are {self.blocks} blocks")
        return ids

    def positions(self, layers: range | None) -> range:
        """Those of `layers` that there are. None stands for all."""
        if layers is None:
            return range(len(self.layers))
        if layers.step != 1 or layers.start < 0:
            raise ValueError(f"layers is {layers}; give neighbouring positions, counted from 0")
        return range(len(self.layers))[layers.start : max(layers.stop, 0)]


def planes_of(tensors: Sequence[Any], block_axes: Sequence[int]) -> Planes:
    """Takes torch tensors or NumPy arrays, and for each the axis that counts its blocks."""
    layers = []
    for position, (tensor, block_axis) in enumerate(zip(tensors, block_axes, strict=True)):
        try:
            layers.append(layer_of(tensor, block_axis))
        except ValueError as error:
            raise ValueError(f"tensor {position} cannot be cached: {error}") from None
    _check_alike(layers)
    _check_apart(layers)
    return Planes(layers)


def _check_alike(layers: list[Layer]) -> None:
    for position, layer in enumerate(layers):
        if layer.blocks != layers[0].blocks:
            raise ValueError(
                f"tensor {position} has {layer.blocks} blocks (shape {tuple(layer.tensor.shape)}, "
                f"axis {layer.block_axis}) and tensor 0 has {layers[0].blocks}; check block_axis"
            )
        if layer.device != layers[0].device:
            raise ValueError(
                f"tensor {position} is on {layer.device} and tensor 0 on {layers[0].device}; "
                "register each device's tensors as a shard of their own"
            )


def _check_apart(layers: list[Layer]) -> None:
    for (i, first), (j, second) in itertools.combinations(enumerate(layers), 2):
        try:
            overlap = np.shares_memory(first.items, second.items, _MAX_OVERLAP_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            continue
        if overlap:
            raise ValueError(f"tensors {i} and {j} overlap in memory; register shared layers once")


def _signature(layers: Sequence[Layer]) -> str:
    alike = itertools.groupby(layer.arrangement for layer in layers)
    text = "; ".join(f"{len(list(group))} x {arrangement}" for arrangement, group in alike)
    if len(text) <= _MAX_SIGNATURE_BYTES and text.isascii():
        return text
    return f"{ascii(text)[1:100]}... {len(layers)} layers, {hashlib.sha256(text.encode()).hexdigest()[:32]}"
