"""One tensor of paged KV, reduced to where its blocks' bytes lie."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvmesh_ops import virtual_memory
from kvmesh_ops.gpu import require_extra

MAX_PLANES = 1 << 16


class Axis(NamedTuple):
    length: int
    stride_bytes: int


@dataclass(frozen=True, eq=False)
class Layer:
    """Block `b` of plane `p` is the `run_bytes` at `plane_addresses[p] + b * stride_bytes`."""

    tensor: Any
    block_axis: int
    device: str
    dtype: str
    blocks: int
    stride_bytes: int
    run_bytes: int
    plane_addresses: NDArray[np.int64]
    # Block axis first, and an item's bytes last. On a GPU it is good for its addresses only.
    items: NDArray[np.uint8]
    arrangement: str

    @property
    def block_bytes(self) -> int:
        return self.run_bytes * len(self.plane_addresses)

    @cached_property
    def grain_bytes(self) -> int:
        """The greatest size that divides a run, and the distance between any two."""
        return math.gcd(self.run_bytes, self.stride_bytes, *np.diff(self.plane_addresses).tolist())

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The lowest address, and one past the highest."""
        reach = (self.blocks - 1) * self.stride_bytes
        first, last = int(self.plane_addresses.min()), int(self.plane_addresses.max())
        return first + min(reach, 0), last + max(reach, 0) + self.run_bytes


class _Memory(NamedTuple):
    tensor: Any
    device: str
    address: int
    item_bytes: int
    strides_bytes: tuple[int, ...]


def layer_of(tensor: Any, block_axis: int) -> Layer:
    memory = _array_memory(tensor) if isinstance(tensor, np.ndarray) else _tensor_memory(tensor)
    shape = tuple(tensor.shape)
    if not -len(shape) <= block_axis < len(shape):
        raise ValueError(f"its shape {shape} has no axis {block_axis} to count blocks")
    if 0 in shape:
        raise ValueError(f"its shape {shape} holds nothing")
    axes = [Axis(*pair) for pair in zip(shape, memory.strides_bytes, strict=True)]
    _check_no_overlap(axes, memory.item_bytes)
    blocks = axes.pop(block_axis)
    order = sorted((i for i, axis in enumerate(axes) if axis.length > 1), key=lambda i: -abs(axes[i].stride_bytes))
    outer, run_bytes = _split_run([axes[i] for i in order], blocks, memory.item_bytes)
    dtype = str(tensor.dtype).removeprefix("torch.")
    lengths, strides = zip(blocks, *axes, Axis(memory.item_bytes, 1), strict=True)
    return Layer(
        tensor=memory.tensor,
        block_axis=block_axis % len(shape),
        device=memory.device,
        dtype=dtype,
        blocks=blocks.length,
        stride_bytes=blocks.stride_bytes,
        run_bytes=run_bytes,
        plane_addresses=_plane_addresses(memory.address, outer),
        items=virtual_memory.view(memory.address, lengths, strides),
        arrangement=f"{dtype}[{','.join(str(axis.length) for axis in axes)}]{_order_text(order)} run={run_bytes}",
    )


def _array_memory(array: NDArray[Any]) -> _Memory:
    if array.dtype.hasobject:
        raise ValueError("it holds Python objects, not numbers")
    if not array.flags.writeable:
        raise ValueError("it is read-only, so nothing could be loaded into it")
    return _Memory(array, "cpu", array.ctypes.data, array.itemsize, array.strides)


def _tensor_memory(tensor: Any) -> _Memory:
    if not hasattr(tensor, "data_ptr"):
        raise ValueError(f"it is a {type(tensor).__name__}, not a torch tensor or a NumPy array")
    import torch

    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"it is a {tensor.layout} tensor on {tensor.device}, not a dense one on a CPU or CUDA device")
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError("it has no memory of its own")
    item_bytes = tensor.element_size()
    strides_bytes = tuple(stride * item_bytes for stride in tensor.stride())
    # The detached twin keeps this memory alive even if the caller points the tensor elsewhere.
    return _Memory(tensor.detach(), _device_of(tensor), tensor.data_ptr(), item_bytes, strides_bytes)


def _device_of(tensor: Any) -> str:
    if not tensor.is_cuda:
        return "cpu"
    require_extra()
    from kvmesh_ops.gpu.driver import visible_uuids

    try:
        return visible_uuids()[int(tensor.device.index)]
    except OSError as error:
        raise ValueError(f"it is not on an NVIDIA GPU that works ({error})") from error


def _check_no_overlap(axes: list[Axis], item_bytes: int) -> None:
    reach_bytes = item_bytes
    for stride_bytes, length in sorted((abs(axis.stride_bytes), axis.length) for axis in axes if axis.length > 1):
        if stride_bytes < reach_bytes:
            raise ValueError("its strides make items overlap, as in an expanded tensor; give each block its own memory")
        reach_bytes += stride_bytes * (length - 1)


def _split_run(axes: list[Axis], blocks: Axis, item_bytes: int) -> tuple[list[Axis], int]:
    """The inner axes that are contiguous make the run. Each position along the others is a plane."""
    run_bytes = item_bytes
    # Stopping at the block stride arranges a tensor of one block as it would be with more.
    while axes and axes[-1].stride_bytes == run_bytes != blocks.stride_bytes:
        run_bytes *= axes.pop().length
    return axes, run_bytes


def _plane_addresses(address: int, outer: list[Axis]) -> NDArray[np.int64]:
    if (count := math.prod(axis.length for axis in outer)) > MAX_PLANES:
        raise ValueError(f"its strides break each block into {count} pieces; the limit is {MAX_PLANES}")
    addresses = np.array([address], np.int64)
    for axis in outer:
        addresses = np.add.outer(addresses, np.arange(axis.length) * axis.stride_bytes).ravel()
    return addresses


def _order_text(order: list[int]) -> str:
    return "" if order == sorted(order) else f" order={','.join(map(str, order))}"
