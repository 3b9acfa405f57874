"""The tensors behind the block ids of both devices."""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from kvmesh import InvalidRequest
from kvmesh.blocks.sequence import Device
from kvmesh_ops.block_copier import BlockCopier
from kvmesh_ops.planes import Planes, planes_of

Tensors: TypeAlias = list[Any] | tuple[Any, ...] | Mapping[str, Any]


class Pages:
    def __init__(self, tensors: Tensors, swap_tensors: Tensors, block_axis: int) -> None:
        try:
            gpu, cpu = _planes(tensors, block_axis), _planes(swap_tensors, block_axis)
            if gpu.blocks < 2:
                raise ValueError(f"the tensors have {gpu.blocks} blocks, and the null block alone takes one")
            self._copiers = {("gpu", "gpu"): BlockCopier(gpu, gpu)}
            if cpu.layers:
                self._copiers |= {("gpu", "cpu"): BlockCopier(gpu, cpu), ("cpu", "gpu"): BlockCopier(cpu, gpu)}
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        self.blocks: dict[Device, int] = {"gpu": gpu.blocks, "cpu": cpu.blocks}

    def copy(self, source: Device, target: Device, pairs: Collection[tuple[int, int]]) -> None:
        if pairs:
            self._copiers[source, target].copy(*zip(*pairs, strict=True))


def _planes(tensors: Tensors, block_axis: int) -> Planes:
    if not isinstance(tensors, list | tuple | Mapping):
        raise ValueError(f"tensors must be a list, or a dict by layer name, not {type(tensors).__name__}")
    listed = [tensors[name] for name in sorted(tensors)] if isinstance(tensors, Mapping) else tensors
    return planes_of(listed, [block_axis] * len(listed))
