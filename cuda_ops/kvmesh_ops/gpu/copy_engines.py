"""Copies by the GPU's copy engines, which take no SM from the model but cost CPU time for each entry."""

import itertools
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from cuda.bindings import driver as cuda

from kvmesh_ops.gpu.driver import call
from kvmesh_ops.planes import Planes
from kvmesh_ops.spans import Band, Int64s, Placed, Span, spans

_FIRST_DRIVER_WITH_BATCHES = 12080
# The GPU starts on one batch while the next is being handed over.
_BATCH_ENTRIES = 512


def available() -> bool:
    return bool(call("cuDriverGetVersion") >= _FIRST_DRIVER_WITH_BATCHES)


class CopyEngines:
    def __init__(self, planes: Planes) -> None:
        self._bands = lru_cache(maxsize=512)(partial(_bands_of, planes))
        self._tensor_starts = np.array([layer.bounds[0] for layer in planes.layers])

    def copy(self, to_arena: bool, blocks: Int64s, parts: Sequence[Placed], layers: range, stream: int) -> None:
        """Queue the copies. Each part's offset is its address."""
        # Extents are not joined, because one copy may not cover two pinned segments.
        found = (span for band in self._bands(layers) for span in spans(band, blocks, parts, join=False))
        entries = [self._entries(span) for span in found]
        if entries:
            in_arena, in_pages, sizes = np.concatenate(entries, axis=1)
            targets, sources = (in_arena, in_pages) if to_arena else (in_pages, in_arena)
            copy_batches(targets, sources, sizes, stream)

    def _entries(self, span: Span) -> Int64s:
        """Rows of arena addresses, page addresses and sizes, with adjacent runs merged."""
        first = np.diff(span.addresses, prepend=0) != span.run_bytes
        # Two allocations may be neighbours, but one copy may not cover both.
        first |= np.isin(span.addresses, self._tensor_starts)
        runs = np.flatnonzero(first)
        sizes = np.diff(runs, append=len(first)) * span.run_bytes
        return np.stack([span.offset + runs * span.run_bytes, span.addresses[runs], sizes])


def copy_batches(targets: Int64s, sources: Int64s, sizes: Int64s, stream: int) -> None:
    attributes = cuda.CUmemcpyAttributes()
    attributes.srcAccessOrder = cuda.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    attributes.flags = int(cuda.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE)
    for i in range(0, len(sizes), _BATCH_ENTRIES):
        batch = slice(i, i + _BATCH_ENTRIES)
        pointers = (list(map(cuda.CUdeviceptr, side[batch].tolist())) for side in (targets, sources))
        call("cuMemcpyBatchAsync", *pointers, sizes[batch].tolist(), len(sizes[batch]), [attributes], [0], 1, stream)


def _bands_of(planes: Planes, layers: range) -> list[Band]:
    alike = (list(group) for _, group in itertools.groupby(layers, lambda i: planes.layers[i].run_bytes))
    return [Band(planes, range(positions[0], positions[-1] + 1)) for positions in alike]
