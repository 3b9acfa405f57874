"""A prefix-caching block allocator, for engines that have none."""

from kvmesh.blocks.allocator import Allocator
from kvmesh.blocks.pool import NULL_BLOCK, OutOfBlocks
from kvmesh.blocks.sequence import Device, Sequence

__all__ = ["NULL_BLOCK", "Allocator", "Device", "OutOfBlocks", "Sequence"]
