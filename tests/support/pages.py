"""Paged KV in NumPy, whose bytes are a function of the tokens before them, as real KV's are."""

import itertools
import secrets
import zlib

import numpy as np


def prompt(length):
    """Tokens that no other test has."""
    return np.random.default_rng(secrets.randbits(64)).integers(0, 100_000, length).tolist()


class Pages:
    """Layers of `[2, blocks, block_tokens, words]` uint64. By default a chunk of 256 tokens is 64 KiB."""

    def __init__(self, blocks=256, layers=2, words=8, block_tokens=16, seed=0):
        self.block_tokens, self.seed = block_tokens, seed
        self.tensors = [np.zeros((2, blocks, block_tokens, words), np.uint64) for _ in range(layers)]
        self._order = itertools.cycle(np.random.default_rng(seed).permutation(blocks).tolist())

    def register(self, client, model="model", weights="w", **options):
        return client.register(
            self.tensors, model=model, weights=weights, block_tokens=self.block_tokens, block_axis=1, **options
        )

    def take(self, tokens):
        """Zeroed blocks for this many tokens: those that were taken longest ago."""
        ids = list(itertools.islice(self._order, -(-tokens // self.block_tokens)))
        for tensor in self.tensors:
            tensor[:, ids] = 0
        return ids

    def compute(self, tokens, ids=None, salt=""):
        """Put the tokens' KV in blocks, and return their ids."""
        ids = self.take(len(tokens)) if ids is None else ids
        blocks, offsets = self._slots(ids, len(tokens))
        for layer, tensor in enumerate(self.tensors):
            tensor[:, blocks, offsets] = self._kv(tokens, layer, salt)
        return ids

    def valid(self, tokens, ids, salt="", layers=None):
        """How many leading tokens have the right KV in these blocks."""
        blocks, offsets = self._slots(ids, len(tokens))
        right = np.ones(len(tokens), bool)
        for layer in layers or range(len(self.tensors)):
            right &= (self.tensors[layer][:, blocks, offsets] == self._kv(tokens, layer, salt)).all(axis=(0, 2))
        return len(tokens) if right.all() else int(right.argmin())

    def untouched(self, ids, layers=None):
        return not any(self.tensors[layer][:, ids].any() for layer in layers or range(len(self.tensors)))

    def store(self, cache, tokens, salt=""):
        return cache.store(tokens, self.compute(tokens, salt=salt), salt=salt).result()

    def load(self, cache, tokens, salt=""):
        """Look up and retrieve into fresh blocks, check the bytes, and return how many tokens came."""
        ids = self.take(len(tokens))
        with cache.lookup(tokens, salt=salt) as hit:
            loaded = cache.retrieve(hit, ids).result()
        assert self.valid(tokens[:loaded], ids, salt) == loaded, "wrong bytes were loaded"
        assert self.untouched(ids[hit.tokens // self.block_tokens :]), "blocks past the hit were written"
        return loaded

    def _slots(self, ids, tokens):
        positions = np.arange(tokens)
        return np.asarray(ids, int)[positions // self.block_tokens], positions % self.block_tokens

    def _kv(self, tokens, layer, salt):
        odd = np.arange(1, 2 * len(tokens), 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        history = np.cumsum((np.asarray(tokens, np.uint64) + np.uint64(1)) * odd)
        words = self.tensors[layer].shape[-1]
        start = zlib.crc32(f"{self.seed} {layer} {salt}".encode())
        return history[None, :, None] + np.arange(start, start + 2 * words, dtype=np.uint64).reshape(2, 1, words)
