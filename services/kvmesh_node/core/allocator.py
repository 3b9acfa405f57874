"""The free space of an arena.

A chunk may take several holes, so any eviction helps to make room for any chunk, and the policy alone decides what
goes. Holes are binned by the power of two of their length, and merge with their neighbours within a segment.
"""

from collections.abc import Iterable

from kvmesh_node.core.chunk import Extent, padded

_BINS = 64


class Allocator:
    def __init__(self, segment_bytes: int) -> None:
        self.free_bytes = 0
        self._segment_bytes = segment_bytes
        self._bins: list[dict[int, int]] = [{} for _ in range(_BINS)]
        self._bin_bytes = [0] * _BINS
        self._occupied = 0  # One bit for each bin that has a hole.
        self._length_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}

    def allocate(self, size_bytes: int, max_extents: int) -> tuple[Extent, ...] | None:
        """Take space, ignoring holes so small that it would need more than `max_extents` of them."""
        wanted = padded(size_bytes)
        smallest_bin = min(((wanted - 1) // max_extents).bit_length() + 1, self._segment_bytes.bit_length())
        if self.free_bytes < wanted or sum(self._bin_bytes[smallest_bin:]) < wanted:
            return None
        extents = []
        while size_bytes > 0:
            wanted = padded(size_bytes)
            offset = self._best_hole(wanted)
            length = self._remove(offset)
            if length > wanted:
                self._add(offset + wanted, length - wanted)
            extents.append((offset, min(length, size_bytes)))
            size_bytes -= length
        return tuple(extents)

    def free(self, extents: Iterable[Extent]) -> None:
        for start, length in extents:
            end = start + padded(length)
            if start % self._segment_bytes and start in self._start_before:
                start = self._start_before[start]
                self._remove(start)
            if end % self._segment_bytes and end in self._length_at:
                end += self._remove(end)
            self._add(start, end - start)

    def holes(self) -> list[Extent]:
        return list(self._length_at.items())

    def _best_hole(self, wanted: int) -> int:
        """The offset of a small hole that is large enough, or else of one of the largest."""
        own = wanted.bit_length()
        if self._bins[own]:
            offset, length = self._newest(own)
            if length >= wanted:
                return offset
        larger = self._occupied >> (own + 1)
        chosen = own + (larger & -larger).bit_length() if larger else self._occupied.bit_length() - 1
        return self._newest(chosen)[0]

    def _newest(self, index: int) -> Extent:
        # Unlike `reversed`, `popitem` does not walk the deleted entries again at each call.
        holes = self._bins[index]
        offset, length = holes.popitem()
        holes[offset] = length
        return offset, length

    def _add(self, offset: int, length: int) -> None:
        index = length.bit_length()
        self._bins[index][offset] = self._length_at[offset] = length
        self._start_before[offset + length] = offset
        self._bin_bytes[index] += length
        self._occupied |= 1 << index
        self.free_bytes += length

    def _remove(self, offset: int) -> int:
        length = self._length_at.pop(offset)
        index = length.bit_length()
        del self._bins[index][offset], self._start_before[offset + length]
        self._bin_bytes[index] -= length
        if not self._bins[index]:
            self._occupied ^= 1 << index
        self.free_bytes -= length
        return length
