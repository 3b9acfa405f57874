"""The GPU tier's memory, which the node owns and clients map through a descriptor."""

from collections.abc import Sequence
from typing import Protocol

from kvmesh_ops.arena import Arena
from kvmesh_ops.gpu import require_extra


class DeviceArena(Protocol):
    fd: int
    size_bytes: int
    device: str

    def fill(
        self, host: Arena, source_extents: Sequence[tuple[int, int]], target_extents: Sequence[tuple[int, int]]
    ) -> None:
        """Copy a chunk in from host memory. Blocks until it has landed."""

    def close(self) -> None:
        """The memory returns to the GPU once every client has unmapped it too."""


def gpu_arenas(size_bytes: int) -> list[DeviceArena]:
    """One arena on each visible GPU."""
    require_extra()
    from kvmesh_ops.gpu.arena import create_arenas

    return [*create_arenas(size_bytes)]
