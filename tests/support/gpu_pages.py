"""Paged KV on a GPU, in which every byte of a prompt's blocks is a number that the test chooses."""

import torch

# Most of a second on any GPU.
DELAY_CYCLES = 1_500_000_000


class GpuPages:
    """One prompt's blocks to store from, and one's to load into. A chunk is 4 MiB."""

    def __init__(self, client, tokens=1024):
        self.tokens, blocks = tokens, tokens // 16
        self.tensors = [torch.zeros(2, 2 * blocks, 16, 2048, dtype=torch.uint8, device="cuda") for _ in range(4)]
        self.sources, self.targets = range(blocks), range(blocks, 2 * blocks)
        self.cache = client.register(self.tensors, model="gpu", weights="w", block_tokens=16, block_axis=1)

    def fill(self, blocks, value):
        for tensor in self.tensors:
            tensor[:, blocks.start : blocks.stop] = value

    def holds(self, blocks, value):
        return all(bool((tensor[:, blocks.start : blocks.stop] == value).all()) for tensor in self.tensors)

    def store(self, prompt, value):
        self.fill(self.sources, value)
        return self.cache.store(prompt, self.sources).result()

    def load(self, prompt, value):
        """Checks the bytes, and returns the hit's tokens by tier."""
        self.fill(self.targets, 0)
        with self.cache.lookup(prompt) as hit:
            assert self.cache.retrieve(hit, self.targets).result() == self.tokens
        assert self.holds(self.targets, value)
        return hit.sources
