"""A sequence's tokens, hashes and block table."""

import copy
from array import array
from dataclasses import replace
from typing import Literal, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from kvmesh import HashChain, Prefix
from kvmesh_api.hashes import HASH_BYTES

Device: TypeAlias = Literal["gpu", "cpu"]
"""Where the model runs, and where sequences are swapped to. Without a GPU both are in host memory."""


class Sequence:
    """An `Allocator` makes sequences and changes them. Everybody else only reads them."""

    def __init__(self, chain: HashChain, tokens: npt.NDArray[np.uint32]) -> None:
        self.tokens = array("I", tokens.tobytes())
        self.hashes: list[bytes] = np.frombuffer(chain.extend(tokens).prefix().hashes, f"V{HASH_BYTES}").tolist()
        """One for each full block."""
        self.block_ids: list[int] = []
        self.computed_tokens = 0
        """Leading tokens whose KV is in the blocks. The engine computes the rest."""
        self.device: Device = "gpu"
        self.null_blocks = 0
        """Leading blocks that have left the sliding window."""
        self._chain = chain

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"<Sequence of {len(self)} tokens, {self.computed_tokens} computed, on the {self.device}>"

    def pending_slots(self) -> list[int]:
        """Where the KV of each uncomputed token goes: block id * block tokens + offset. No other sequence has them."""
        size = self._chain.chunk_tokens
        return [self.block_ids[at // size] * size + at % size for at in range(self.computed_tokens, len(self))]

    def prefix(self, chunk_tokens: int) -> Prefix:
        """The tokens as the client would hash them."""
        blocks = chunk_tokens // self._chain.chunk_tokens
        whole = self._hashed_to(len(self)).prefix()
        return replace(whole, hashes=b"".join(self.hashes[blocks - 1 :: blocks]), chunk_tokens=chunk_tokens)

    def _extend(self, tokens: npt.NDArray[np.uint32]) -> None:
        self.tokens.frombytes(tokens.tobytes())
        size = self._chain.chunk_tokens
        for end in range((len(self.hashes) + 1) * size, len(self) + 1, size):
            self.hashes.append(self._hashed_to(end).digest())

    def _copy(self) -> Self:
        twin = copy.copy(self)
        twin.tokens, twin.hashes, twin.block_ids = self.tokens[:], self.hashes[:], self.block_ids[:]
        twin._chain = self._chain.copy()
        return twin

    def _hashed_to(self, end: int) -> HashChain:
        return self._chain.extend(np.array(self.tokens[self._chain.tokens : end], np.uint32))
