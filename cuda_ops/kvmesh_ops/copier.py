"""Copying chunks between an engine's pages and an arena, on any device."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvmesh_ops.cpu_copier import CpuCopier
from kvmesh_ops.mapping import Mapping
from kvmesh_ops.planes import Planes
from kvmesh_ops.spans import Int64s


class Mark(Protocol):
    def wait(self) -> None:
        """Sleep until the work that was queued before the mark has finished."""


class Copier(Protocol):
    """Copies block their thread, and several may run at once. When one returns or raises, nothing is in flight.

    `blocks` has a row of block ids for each chunk, in which -1 leaves that block's bytes alone on both sides.
    `extents` has rows of (row of `blocks`, arena offset, length), in order. A chunk with no extents is left out.
    """

    def mark(self) -> Mark:
        """Call on the engine's thread: marks the work queued so far on its current stream."""

    def gather(self, mapping: Mapping, blocks: Int64s, extents: Int64s) -> None:
        """Pages to arena."""

    def scatter(self, mapping: Mapping, blocks: Int64s, extents: Int64s, layers: range | None = None) -> None:
        """Arena to pages. `layers` picks tensors by position."""

    def read_blocks(self, layer: int, block_ids: Sequence[int] | Int64s) -> NDArray[np.uint8]:
        """A host copy of some blocks of one tensor: block axis first, then the others, then each item's bytes."""


def copier_for(planes: Planes) -> Copier:
    """On a GPU this first proves a round trip through scratch memory, and raises ValueError if it is not exact."""
    if planes.device == "cpu":
        return CpuCopier(planes)
    from kvmesh_ops.gpu.proof import proven_copier

    return proven_copier(planes)
