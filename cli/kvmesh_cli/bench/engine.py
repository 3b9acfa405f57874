"""A stand-in for an engine: paged KV in the shape of an 8B model, and a prompt that fills it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import kvmesh
from kvmesh_api.limits import CHUNK_TOKENS

MODEL = "kvmesh-bench"
_LAYERS, _BLOCK_TOKENS, _HEADS, _HEAD_BYTES = 32, 16, 8, 256
CHUNK_BYTES = _LAYERS * 2 * CHUNK_TOKENS * _HEADS * _HEAD_BYTES


class Engine:
    def __init__(self, chunks: int, device: str) -> None:
        self.tokens = np.arange(chunks * CHUNK_TOKENS)
        self.size_bytes = chunks * CHUNK_BYTES
        random, blocks = np.random.default_rng(0), len(self.tokens) // _BLOCK_TOKENS
        self._blocks = random.permutation(blocks).tolist()
        first = random.integers(0, 256, (2, blocks, _BLOCK_TOKENS, _HEADS, _HEAD_BYTES), np.uint8)
        self._first_layer: Any = first if device == "cpu" else _on_gpu(first)
        self._layers: Sequence[Any] = [self._first_layer ^ layer for layer in range(_LAYERS)]

    def attach(self, client: kvmesh.Client) -> kvmesh.Cache:
        return client.register(self._layers, model=MODEL, weights="none", block_tokens=_BLOCK_TOKENS, block_axis=1)

    def store(self, cache: kvmesh.Cache) -> None:
        self._expect_all("stored", cache.store(self.tokens, self._blocks).result())

    def load(self, cache: kvmesh.Cache) -> None:
        with cache.lookup(self.tokens) as hit:
            self._expect_all("loaded", cache.retrieve(hit, self._blocks).result())

    def forget(self) -> None:
        for layer in self._layers:
            layer[...] = 0
        # Reading a value waits for a GPU to finish, so that the next copy is timed alone.
        int(self._layers[-1][0, 0, 0, 0, 0])

    def verify(self) -> None:
        if not all((layer == self._first_layer ^ index).all() for index, layer in enumerate(self._layers)):
            raise kvmesh.Error("the bytes that were loaded differ from those that were stored; please report this")

    def _expect_all(self, verb: str, tokens: int) -> None:
        if tokens != len(self.tokens):
            raise kvmesh.Unavailable(f"only {tokens} of {len(self.tokens)} tokens were {verb}; try a smaller --size")


def _on_gpu(array: Any) -> Any:
    import torch

    if not torch.cuda.is_available():
        raise kvmesh.InvalidRequest("--gpu was given, but torch sees no GPU")
    return torch.from_numpy(array).cuda()
