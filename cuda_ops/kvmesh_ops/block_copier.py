"""Copies from block to block, within one set of pages or between two."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kvmesh_ops.crew import Crew
from kvmesh_ops.layers import Layer
from kvmesh_ops.planes import Planes
from kvmesh_ops.spans import Int64s

# Blocks pass through a temporary. In host memory it should fit the processor's cache; a GPU just has little to spare.
_HOST_BATCH_BYTES = 512 << 10
_GPU_BATCH_BYTES = 64 << 20


class BlockCopier:
    def __init__(self, source: Planes, target: Planes) -> None:
        if _shapes(source) != _shapes(target):
            raise ValueError(f"blocks of {source.signature} do not fit blocks of {target.signature}")
        self._source, self._target = source, target
        self._crew = Crew()

    def copy(self, source_ids: ArrayLike, target_ids: ArrayLike) -> None:
        """No block may be both a source and a target. On a GPU the copies run on the current stream."""
        sources, targets = self._source.checked(source_ids), self._target.checked(target_ids)
        if not len(sources):
            return
        layers = list(zip(self._source.layers, self._target.layers, strict=True))
        if self._source.device == self._target.device == "cpu":
            tasks = [partial(_copy_in_host_memory, *pair, sources, targets) for pair in layers]
            self._crew.run(tasks, len(sources) * self._source.block_bytes // (4 * _HOST_BATCH_BYTES))
        else:
            copy_with_torch(layers, sources, targets)


def _shapes(planes: Planes) -> list[tuple[str, tuple[int, ...]]]:
    return [(layer.dtype, layer.items.shape[1:]) for layer in planes.layers]


def _batches(layer: Layer, blocks: int, batch_bytes: int) -> list[slice]:
    step = max(batch_bytes // layer.block_bytes, 1)
    return [slice(start, start + step) for start in range(0, blocks, step)]


def _copy_in_host_memory(source: Layer, target: Layer, sources: Int64s, targets: Int64s) -> None:
    for batch in _batches(source, len(sources), _HOST_BATCH_BYTES):
        target.items[targets[batch]] = source.items[sources[batch]]


def copy_with_torch(layers: list[tuple[Layer, Layer]], sources: Int64s, targets: Int64s) -> None:
    import torch

    def integers(layer: Layer) -> Any:
        """Indexing is not implemented for every dtype."""
        kind = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[layer.items.shape[-1]]
        tensor = torch.from_numpy(layer.tensor) if isinstance(layer.tensor, np.ndarray) else layer.tensor
        return tensor.view(kind).movedim(layer.block_axis, 0)

    pairs = [(integers(source), integers(target)) for source, target in layers]
    source_ids = torch.from_numpy(sources).to(pairs[0][0].device)
    target_ids = torch.from_numpy(targets).to(pairs[0][1].device)
    for (layer, _), (source, target) in zip(layers, pairs, strict=True):
        for batch in _batches(layer, len(sources), _GPU_BATCH_BYTES):
            target.index_copy_(0, target_ids[batch], source.index_select(0, source_ids[batch]).to(target.device))
