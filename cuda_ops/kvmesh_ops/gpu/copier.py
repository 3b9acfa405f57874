"""Copies between pages on a GPU and an arena, in host memory or on that GPU."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvmesh_ops.gpu import copy_engines
from kvmesh_ops.gpu.driver import call, gpu_of
from kvmesh_ops.gpu.kernel import Variant
from kvmesh_ops.gpu.lanes import Lane, lane_for
from kvmesh_ops.gpu.launcher import launcher_for
from kvmesh_ops.gpu.streams import GpuMark
from kvmesh_ops.gpu.tables import Tables, variant_for
from kvmesh_ops.mapping import Mapping
from kvmesh_ops.planes import Planes
from kvmesh_ops.spans import Int64s, Placed, place

# Neither has been tuned on a GPU; `benchmarks/gpu.py` times the alternatives. An entry costs the copy engines about
# a microsecond of CPU, and from this size the link takes twice as long to carry it.
ENGINE_RUN_BYTES = 128 << 10
LINK_PROGRAMS = 8


class GpuCopier:
    def __init__(self, planes: Planes, variant: Variant | None = None) -> None:
        self._planes = planes
        self._gpu = gpu_of(planes.device)
        self.variant = variant or variant_for(planes)
        self.link_programs = LINK_PROGRAMS
        shortest_bytes = min(layer.run_bytes for layer in planes.layers)
        self.by_engines = shortest_bytes >= ENGINE_RUN_BYTES and copy_engines.available()
        self._tables = Tables(planes, self.variant)
        self._engines = copy_engines.CopyEngines(planes)
        self._launcher = launcher_for(self._gpu, self.variant)
        self._stores, self._loads = lane_for(self._gpu, True), lane_for(self._gpu, False)
        # Within the GPU a copy is over so soon that it may as well take every SM.
        self._local_programs = 2 * self._gpu.attribute("MULTIPROCESSOR_COUNT")

    def mark(self) -> GpuMark:
        return GpuMark(self._gpu, torch.cuda.current_stream(self._gpu.ordinal).cuda_stream)

    def gather(self, mapping: Mapping, blocks: Int64s, extents: Int64s) -> None:
        self._copy(self._stores, mapping, blocks, extents, None)

    def scatter(self, mapping: Mapping, blocks: Int64s, extents: Int64s, layers: range | None = None) -> None:
        self._copy(self._loads, mapping, blocks, extents, layers)

    def read_blocks(self, layer: int, block_ids: Sequence[int] | Int64s) -> NDArray[np.uint8]:
        source = self._planes.layers[layer]
        items = source.tensor.unsqueeze(-1).view(torch.uint8).movedim(source.block_axis, 0)
        copy: NDArray[np.uint8] = items[torch.tensor(self._planes.checked(block_ids))].cpu().numpy()
        return copy

    def _copy(self, lane: Lane, mapping: Mapping, blocks: Int64s, extents: Int64s, layers: range | None) -> None:
        if mapping.on_gpu and mapping.device != self._planes.device:
            raise ValueError(f"pages on {self._planes.device} cannot be copied with the arena on {mapping.device}")
        blocks, parts = place(self._planes, mapping.size_bytes, blocks, extents)
        layers = self._planes.positions(layers)
        address = mapping.address
        # A kernel that touches host memory that is not pinned kills the engine's context.
        reach_bytes = mapping.size_bytes if mapping.on_gpu else mapping.pinned_bytes
        direct: list[Placed] = []
        unpinned: list[Placed] = []
        for row, position, offset, length in parts:
            (direct if offset + length <= reach_bytes else unpinned).append((row, position, address + offset, length))
        with lane.stream.turn():
            if mapping.on_gpu:
                self._by_kernel(lane, blocks, direct, layers, self._local_programs)
            else:
                self._over_link(lane, blocks, direct, layers)
                self._through_staging(lane, blocks, unpinned, layers)

    def _through_staging(self, lane: Lane, blocks: Int64s, parts: list[Placed], layers: range) -> None:
        # A gather skips absent blocks, so their bytes must be in the staging memory to come back unchanged.
        stage_in = not lane.to_arena or (blocks < 0).any()
        for load, homes in lane.staged(parts):
            moves = [(staged, home, length) for (_, _, staged, length), home in zip(load, homes, strict=True)]
            for staged, home, length in moves if stage_in else ():
                ctypes.memmove(staged, home, length)
            self._over_link(lane, blocks, load, layers)
            lane.stream.drain()
            for staged, home, length in moves if lane.to_arena else ():
                ctypes.memmove(home, staged, length)

    def _over_link(self, lane: Lane, blocks: Int64s, parts: list[Placed], layers: range) -> None:
        if self.by_engines:
            self._engines.copy(lane.to_arena, blocks, parts, layers, lane.stream.handle)
        else:
            self._by_kernel(lane, blocks, parts, layers, self.link_programs)

    def _by_kernel(self, lane: Lane, blocks: Int64s, parts: list[Placed], layers: range, programs: int) -> None:
        for table in self._tables.launches(lane.to_arena, blocks, parts, layers):
            # The driver has read pageable memory by the time that it returns, and the stream orders the rest.
            call("cuMemcpyHtoDAsync", lane.table_address, table.ctypes.data, table.nbytes, lane.stream.handle)
            self._launcher.launch(lane.table_address, programs, lane.stream.handle)
