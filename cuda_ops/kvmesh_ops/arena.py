"""The node's host memory: one file in memory, which clients map through its descriptor."""

import ctypes
import os
import weakref
from collections.abc import Iterable
from typing import Self

from kvmesh_ops import numa, virtual_memory
from kvmesh_ops.descriptors import sealed_memory
from kvmesh_ops.memory_limit import memory_limit


class Arena:
    def __init__(self, fd: int, size_bytes: int) -> None:
        self.fd = fd
        self.size_bytes = size_bytes
        self.address = virtual_memory.map_shared(fd, size_bytes)
        memory = (ctypes.c_ubyte * size_bytes).from_address(self.address)
        # Unmapped with its last view, so that a thread that outlives close() cannot crash the process.
        weakref.finalize(memory, virtual_memory.unmap, self.address, size_bytes).atexit = False
        self._memory = memoryview(memory).cast("B")

    @classmethod
    def create(cls, size_bytes: int, near_gpu: bool = False) -> Self:
        """Takes no time and no memory at any size: pages come with `touch`."""
        if size_bytes <= 0:
            raise ValueError(f"an arena of {size_bytes} bytes can hold nothing; give it a positive size")
        limit_bytes, source = memory_limit()
        if size_bytes > limit_bytes:
            raise ValueError(
                f"an arena of {size_bytes / 2**30:.2f} GiB is larger than the memory limit of "
                f"{limit_bytes / 2**30:.2f} GiB ({source}); ask for less, or raise the limit"
            )
        fd = sealed_memory("kvmesh-arena", size_bytes)
        try:
            arena = cls(fd, size_bytes)
        except OSError:
            os.close(fd)
            raise
        if near_gpu:
            numa.prefer(arena.address, size_bytes, numa.gpu_numa_nodes())
        return arena

    def touch(self, offset: int, length: int) -> None:
        """Allocate these bytes now, charged to this process's cgroup and not to the first client that writes them."""
        with self.views([(offset, length)])[0]:
            virtual_memory.populate(self.address + offset, length, make_huge=True)

    def views(self, extents: Iterable[tuple[int, int]]) -> list[memoryview]:
        views = []
        for offset, length in extents:
            if not 0 <= offset <= offset + length <= self.size_bytes:
                raise ValueError(f"{length} bytes at {offset} lie outside an arena of {self.size_bytes}")
            views.append(self._memory[offset : offset + length])
        return views

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
            self._memory.release()
