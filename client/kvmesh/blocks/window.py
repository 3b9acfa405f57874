"""Which blocks a sequence still needs, and so which prefixes a cache can serve."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass
class Window:
    tokens: int | None
    """How many tokens each token attends to, itself included. None means all."""
    block_tokens: int
    step_tokens: int
    """The window's start is rounded down to a multiple of this: a block, or for the cluster's sake a chunk."""

    def first_block(self, computed_tokens: int) -> int:
        """The first block that the next token needs."""
        start = max(computed_tokens - self.tokens + 1, 0) if self.tokens else 0
        return (start - start % self.step_tokens) // self.block_tokens

    def hit(self, hashes: list[bytes], *caches: Container[bytes]) -> range:
        """The needed blocks of the longest prefix whose needed blocks are all cached."""
        longest = gap = 0
        for blocks, content in enumerate(hashes, 1):
            for cache in caches:
                if content in cache:
                    break
            else:
                if not self.tokens:
                    break
                gap = blocks
            if not gap or gap <= self.first_block(blocks * self.block_tokens):
                longest = blocks
        return range(self.first_block(longest * self.block_tokens), longest)
