"""Copies between pages in host memory and an arena."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from kvmesh_ops import virtual_memory
from kvmesh_ops.crew import Crew
from kvmesh_ops.mapping import Mapping
from kvmesh_ops.planes import Planes
from kvmesh_ops.spans import Int64s, check_copy, placed, spans
from kvmesh_ops.windows import Window, windows_of

# Waking a thread takes about as long as copying this much.
_BYTES_PER_THREAD = 512 << 10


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
        self._copy(Window.gather, mapping, blocks, extents, None)

    def scatter(self, mapping: Mapping, blocks: Int64s, extents: Int64s, layers: range | None = None) -> None:
        self._copy(Window.scatter, mapping, blocks, extents, layers)

    def read_blocks(self, layer: int, block_ids: Sequence[int] | Int64s) -> NDArray[np.uint8]:
        return self._planes.layers[layer].items[self._planes.checked(block_ids)]

    def _copy(
        self,
        move: Callable[[Window, Int64s, NDArray[np.uint8]], None],
        mapping: Mapping,
        blocks: Int64s,
        extents: Int64s,
        layers: range | None,
    ) -> None:
        if mapping.on_gpu:
            raise ValueError(f"pages in host memory cannot be copied with the arena on {mapping.device}")
        layers = check_copy(self._planes, mapping.size_bytes, blocks, extents, layers)
        address = mapping.address
        arena = virtual_memory.view(address, [mapping.size_bytes])
        parts = list(placed(extents))
        windows = self._windows(layers, blocks.shape[1], address)
        found = [(window, span) for window in windows for span in spans(window, blocks, parts)]
        left_bytes = sum(len(span.addresses) * span.run_bytes for _, span in found)
        threads = left_bytes // _BYTES_PER_THREAD
        tasks = []
        for window, (offset, addresses, run_bytes) in found:
            while len(addresses):
                # Long tasks first, since each must win the GIL back; short ones last, so that threads end together.
                task_bytes = max(left_bytes // self._crew.threads, _BYTES_PER_THREAD)
                runs = min(-(-task_bytes // run_bytes), len(addresses))
                tasks.append(partial(move, window, addresses[:runs], arena[offset : offset + runs * run_bytes]))
                addresses, offset, left_bytes = (
                    addresses[runs:],
                    offset + runs * run_bytes,
                    left_bytes - runs * run_bytes,
                )
        self._crew.run(tasks, threads)
