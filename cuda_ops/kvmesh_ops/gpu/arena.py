"""The node's arena on one GPU."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from kvmesh_ops.arena import Arena
from kvmesh_ops.gpu import driver
from kvmesh_ops.gpu.driver import Gpu, call
from kvmesh_ops.gpu.exports import export_memory, map_memory
from kvmesh_ops.gpu.streams import SideStream

Extents = Sequence[tuple[int, int]]


class GpuArena:
    def __init__(self, gpu: Gpu, size_bytes: int) -> None:
        self.device = gpu.uuid
        self._stream = SideStream(gpu, urgent=False)
        with ExitStack() as undo:
            self.fd, self.size_bytes = export_memory(gpu, size_bytes)
            undo.callback(os.close, self.fd)
            self._address = map_memory(gpu, self.fd, self.size_bytes, undo)
            self._undo = undo.pop_all()

    def fill(self, host: Arena, source_extents: Extents, target_extents: Extents) -> None:
        """The driver stages the bytes: nobody waits for a fill, and pinning here would cost time for each GPU."""
        sources = host.views(source_extents)
        if sum(map(len, sources)) != sum(length for _, length in target_extents):
            raise ValueError("a chunk must have the same size in both arenas")
        with self._stream.turn():
            if any(not 0 <= offset <= offset + length <= self.size_bytes for offset, length in target_extents):
                raise ValueError(f"{target_extents} lie outside an arena of {self.size_bytes} bytes")
            for source, target, length in _paired(source_extents, target_extents):
                call("cuMemcpyHtoDAsync", self._address + target, host.address + source, length, self._stream.handle)

    def close(self) -> None:
        with self._stream.turn():
            self.size_bytes = 0
            self._undo.close()


def create_arenas(size_bytes: int) -> list[GpuArena]:
    try:
        devices = driver.visible_uuids()
    except OSError as error:
        raise ValueError(f"a GPU tier needs an NVIDIA GPU; leave out --gpu-memory, or expose one ({error})") from error
    arenas: list[GpuArena] = []
    for device in devices:
        try:
            arenas.append(GpuArena(driver.gpu_of(device), size_bytes))
        except OSError as error:
            for arena in arenas:
                arena.close()
            raise ValueError(
                f"cannot take {size_bytes} bytes on {device} ({error}); change --gpu-memory, or let engines take less"
            ) from error
    return arenas


def _paired(sources: Extents, targets: Extents) -> Iterator[tuple[int, int, int]]:
    """Two lists of extents that hold the same bytes, as (source offset, target offset, length)."""
    remaining = iter(targets)
    target = room = 0
    for source, length in sources:
        while length:
            if not room:
                target, room = next(remaining)
            step = min(length, room)
            yield source, target, step
            source, length, target, room = source + step, length - step, target + step, room - step
