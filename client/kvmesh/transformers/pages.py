"""Moves KV between a transformers cache and a node."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch

import kvmesh
from kvmesh.transformers.eligibility import Uncacheable, kv_of


@dataclass
class Outcome:
    """What the cache did for one call."""

    reused_tokens: int = 0
    stored_tokens: int = 0
    """Leading tokens of the prompt and its answer that are now cached."""
    sources: dict[str, int] = field(default_factory=dict)
    loaded_bytes: int = 0
    load_s: float = 0.0
    """From the start of the lookup until the KV was in place."""
    uncached: str = ""
    """Why the call ran without the cache, if it did."""


class Pages:
    """One identity's KV. Transformers makes new tensors at every step, so each transfer registers the tensors of
    its moment, seen as blocks of one chunk each; the bytes then go straight between them and the node."""

    def __init__(
        self, client: kvmesh.Client, identity: dict[str, Any], chunk_tokens: int, samples: list[torch.Tensor]
    ) -> None:
        self.identity = identity
        self.device = samples[0].device
        self._client = client
        self._chunk_tokens = chunk_tokens
        self._samples = samples
        # A node stages chunks from its disk and peers only for models that are registered with it.
        self._lookups = self._register(self._empty(chunk_tokens))

    def load(self, tokens: torch.Tensor, salt: str, past: Any) -> Outcome:
        started_s = time.perf_counter()
        with self._lookups.lookup(tokens, salt=salt) as hit:
            if not hit.tokens:
                return Outcome()
            tensors = self._empty(hit.tokens)
            with self._register(tensors) as cache:
                loaded = cache.retrieve(hit, range(hit.tokens // self._chunk_tokens)).result()
        if not loaded:
            return Outcome()
        tensors = [tensor[:, :, :loaded] for tensor in tensors]
        for layer, keys, values in zip(past.layers, tensors[::2], tensors[1::2], strict=True):
            layer.lazy_initialization(keys, values)  # update() would copy them
            layer.keys, layer.values = keys, values
        size_bytes = sum(tensor.nbytes for tensor in tensors)
        return Outcome(loaded, 0, dict(hit.sources), size_bytes, time.perf_counter() - started_s)

    def store(self, tokens: torch.Tensor, salt: str, past: Any) -> int:
        # The last generated token has no KV, and generate() may have run a step beyond the end of the text.
        chunks = min(len(tokens), past.get_seq_length()) // self._chunk_tokens
        length = chunks * self._chunk_tokens
        tensors = kv_of(past)
        if not chunks or any(tensor.shape[2] != past.get_seq_length() for tensor in tensors):
            return 0
        with self._register([tensor[:1].contiguous()[:, :, :length] for tensor in tensors]) as cache:
            stored: int = cache.store(tokens[:length], range(chunks), salt=salt).result()
        return stored

    def close(self) -> None:
        self._lookups.close()

    def _empty(self, tokens: int) -> list[torch.Tensor]:
        return [sample.new_empty(1, sample.shape[1], tokens, sample.shape[3]) for sample in self._samples]

    def _register(self, tensors: list[torch.Tensor]) -> kvmesh.Cache:
        size = self._chunk_tokens
        blocks = [torch.unflatten(tensor[0], 1, (-1, size)) for tensor in tensors]
        try:
            return self._client.register(
                blocks, block_tokens=size, chunk_tokens=size, block_axis=1, token_axis=2, **self.identity
            )
        except kvmesh.InvalidRequest as refusal:
            raise Uncacheable(str(refusal)) from None
