"""Pairing the holder's extents with the receiver's, which are cut in other places."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from kvmesh_api.errors import InvalidRequest
from kvmesh_node.core.chunk import Chunk

Extents = npt.NDArray[np.int64]
"""Rows of address and length."""

PIECE_BYTES = 8 << 20
"""UCX reports progress only as requests end, so none is larger than this."""


def addresses_of(chunks: Iterable[Chunk], arena_address: int) -> Extents:
    extents = np.array([extent for chunk in chunks for extent in chunk.extents], "<i8").reshape(-1, 2)
    extents[:, 0] += arena_address
    return extents


class Span:
    """Extents, seen as one run of bytes."""

    def __init__(self, extents: Extents) -> None:
        self._addresses = extents[:, 0]
        self._ends = extents[:, 1].cumsum()
        self._starts = self._ends - extents[:, 1]
        self.size_bytes = int(extents[:, 1].sum())

    @classmethod
    def parse(cls, packed: bytes, chunks: int, chunk_bytes: int) -> "Span":
        """A receiver's extents, which must make room for exactly these chunks."""
        if len(packed) % 16:
            raise InvalidRequest(f"the extents have {len(packed)} bytes; give 16 for each")
        extents = np.frombuffer(packed, "<i8").reshape(-1, 2)
        if (extents <= 0).any() or (extents >> 57).any() or sum(extents[:, 1].tolist()) != chunks * chunk_bytes:
            raise InvalidRequest(f"the extents do not make room for {chunks} chunks of {chunk_bytes} bytes")
        return cls(extents)

    def ends_within(self, start: int, stop: int) -> npt.NDArray[np.int64]:
        first, last = self._ends.searchsorted([start, stop], "right")
        return self._ends[first:last]

    def addresses_at(self, positions: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        rows = self._ends.searchsorted(positions, "right")
        addresses: npt.NDArray[np.int64] = self._addresses[rows] + positions - self._starts[rows]
        return addresses


def pair(source: Span, target: Span, start: int) -> list[tuple[Extents, Extents]]:
    """Pieces that copy all of `source` to `target` from `start` on. In each, the rows match in length."""
    size = source.size_bytes
    piece_starts = np.arange(0, size, PIECE_BYTES)
    ends = [source.ends_within(0, size), target.ends_within(start, start + size) - start]
    cuts = np.unique(np.concatenate([piece_starts, *ends]))
    lengths = np.diff(cuts)
    local = np.column_stack([source.addresses_at(cuts[:-1]), lengths])
    remote = np.column_stack([target.addresses_at(cuts[:-1] + start), lengths])
    rows = cuts.searchsorted(piece_starts[1:])
    return list(zip(np.split(local, rows), np.split(remote, rows), strict=True))
