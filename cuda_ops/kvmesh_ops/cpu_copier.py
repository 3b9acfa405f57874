"""Copies between pages in host memory and an arena."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from kvmesh_ops import virtual_memory
from kvmesh_ops.crew import Crew
from kvmesh_ops.mapping import Mapping
from kvmesh_ops.planes import Planes
from kvmesh_ops.spans import Int64s, place, spans
from kvmesh_ops.windows import windows_of

# Waking a thread takes about as long as copying this much.
_BYTES_PER_THREAD = 1 << 20


class CpuMark:
    def wait(self) -> None:
        """A CPU has finished its work by the time that it calls us."""


class CpuCopier:
    def __init__(self, planes: Planes) -> None:
        self._planes = planes
        self._crew = Crew()
        self._windows = lru_cache(maxsize=512)(partial(windows_of, planes))

    def mark(self) -> CpuMark:
        return CpuMark()

    def gather(self, mapping: Mapping, blocks: Int64s, extents: Int64s) -> None:
        self._copy(True, mapping, blocks, extents, None)

    def scatter(self, mapping: Mapping, blocks: Int64s, extents: Int64s, layers: range | None = None) -> None:
        self._copy(False, mapping, blocks, extents, layers)

    def read_blocks(self, layer: int, block_ids: Sequence[int] | Int64s) -> NDArray[np.uint8]:
        return self._planes.layers[layer].items[self._planes.checked(block_ids)]

    def _copy(self, to_arena: bool, mapping: Mapping, blocks: Int64s, extents: Int64s, layers: range | None) -> None:
        if mapping.on_gpu:
            raise ValueError(f"pages in host memory cannot be copied with the arena on {mapping.device}")
        blocks, parts = place(self._planes, mapping.size_bytes, blocks, extents)
        arena = virtual_memory.view(mapping.address, [mapping.size_bytes])
        moves = [
            (window.gather if to_arena else window.scatter, span)
            for window in self._windows(self._planes.positions(layers), mapping.address)
            for span in spans(window, blocks, parts, join=True)
        ]
        left_bytes = sum(span.size_bytes for _, span in moves)
        threads = min(max(left_bytes // _BYTES_PER_THREAD, 1), self._crew.threads)
        tasks = []
        for move, (offset, addresses, run_bytes) in moves:
            while len(addresses):
                # Long tasks first, since each must win the GIL back; short ones last, so that threads end together.
                runs = -(-max(left_bytes // threads, _BYTES_PER_THREAD) // run_bytes)
                some, addresses = addresses[:runs], addresses[runs:]
                size_bytes = len(some) * run_bytes
                tasks.append(partial(move, some, arena[offset : offset + size_bytes]))
                offset += size_bytes
                left_bytes -= size_bytes
        self._crew.run(tasks, threads)
