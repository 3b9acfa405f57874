"""What one direction of copying needs on a GPU. All of a process's caches share a GPU's two lanes."""

from collections.abc import Iterator, Sequence
from functools import cache

from cuda.bindings import driver as cuda

from kvmesh_ops.gpu.driver import Gpu, call
from kvmesh_ops.gpu.streams import SideStream
from kvmesh_ops.gpu.tables import TABLE_BYTES
from kvmesh_ops.spans import Placed

STAGING_BYTES = 8 << 20

_STAGING_ALIGNED_BYTES = 4096


class Lane:
    """Allocated once and kept, because allocating and freeing can each stall the whole GPU."""

    def __init__(self, gpu: Gpu, to_arena: bool) -> None:
        self.to_arena = to_arena
        # A request is waiting for each load, and none for a store.
        self.stream = SideStream(gpu, urgent=not to_arena)
        with gpu.current():
            self.table_address = int(call("cuMemAlloc", TABLE_BYTES))
            flags = cuda.CU_MEMHOSTALLOC_PORTABLE | cuda.CU_MEMHOSTALLOC_DEVICEMAP
            self._staging_address = int(call("cuMemHostAlloc", STAGING_BYTES, flags))

    def staged(self, parts: Sequence[Placed]) -> Iterator[tuple[list[Placed], list[int]]]:
        """Cut parts into loads that fit the staging memory: each as it lies there, with its own addresses beside it."""
        load: list[Placed] = []
        homes: list[int] = []
        used_bytes = 0
        for row, position, address, length in parts:
            done = 0
            while done < length:
                step = min(length - done, STAGING_BYTES - used_bytes)
                load.append((row, position + done, self._staging_address + used_bytes, step))
                homes.append(address + done)
                done += step
                used_bytes += step + -step % _STAGING_ALIGNED_BYTES
                if used_bytes == STAGING_BYTES:
                    yield load, homes
                    load, homes, used_bytes = [], [], 0
        if load:
            yield load, homes


lane_for = cache(Lane)
