"""How vLLM's KV cache groups, block sizes and block tables become layer groups, chunks and block ids."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size

import kvmesh
from kvmesh.vllm.messages import Run, Runs
from kvmesh.vllm.uncached import Uncacheable

# Exact types: a subclass may give its blocks another meaning.
_FULL = (specs.FullAttentionSpec, specs.MLAAttentionSpec)
_WINDOWED = (specs.SlidingWindowSpec, specs.SlidingWindowMLASpec)
_KNOWN = (*_FULL, *_WINDOWED, specs.ChunkedLocalAttentionSpec, specs.MambaSpec)


@dataclass(frozen=True)
class PagedGroup:
    index: int
    block_tokens: int
    window_tokens: int | None
    state: bool

    @property
    def name(self) -> str:
        return str(self.index)

    def with_layers(self, layers: Sequence[str] = ()) -> kvmesh.Group:
        return kvmesh.Group(self.name, tuple(layers), self.block_tokens, self.window_tokens, self.state)

    def run(self, blocks: KVCacheBlocks, start: int, end: int) -> Run:
        """The blocks of tokens `start` to `end`."""
        stop = -(-end // self.block_tokens)
        first = stop - 1 if self.state else start // self.block_tokens
        return Run(first, [block.block_id for block in blocks.blocks[self.index][first:stop]])


class Paging:
    """Raises Uncacheable for a model whose blocks we do not understand."""

    def __init__(self, config: VllmConfig, kv_config: specs.KVCacheConfig, chunk_tokens: int | None) -> None:
        _check_model(config, kv_config)
        interleave = config.parallel_config.decode_context_parallel_size
        self.groups = [
            _paged(index, kv_config.kv_cache_groups[index].kv_cache_spec, interleave)
            for index in kv_config.prefix_cacheable_group_ids
        ]
        self.attention = [group for group in self.groups if not group.state]
        self.has_state = self.attention != self.groups
        self.has_window = any(group.window_tokens for group in self.groups)
        # vLLM can rebuild the other groups only at a block's end, which is enough for hits but not for a hand-off.
        self.complete = len(self.groups) == len(kv_config.kv_cache_groups)
        # One group of full attention: any whole number of blocks can be loaded, and a load can fail in part.
        self.plain = len(kv_config.kv_cache_groups) == 1 and not (self.has_state or self.has_window)
        self.block_tokens = math.lcm(*(group.block_tokens for group in self.groups))
        self.chunk_tokens = chunk_tokens or self._default_chunk_tokens()
        if self.chunk_tokens % self.block_tokens:
            raise kvmesh.InvalidRequest(
                f"the kvmesh setting chunk_tokens is {chunk_tokens}; it must be a multiple of {self.block_tokens}"
            )
        # An EAGLE drafter's KV at a position depends on the next token, so the end of a hit is computed again.
        # vLLM already keeps a recurrent state one block early for that.
        speculative = config.speculative_config
        self._drops_end = speculative is not None and speculative.use_eagle_block_drop() and not self.has_state

    def loadable(self, hit: kvmesh.Hit, tokens: int) -> int:
        """How much of a hit to load for a sequence of `tokens`, whose last token must be left to compute."""
        limit = min(tokens - 1, hit.tokens - self._drops_end)
        if self.plain:
            return max(limit, 0) // self.block_tokens * self.block_tokens
        return max((length for length in hit.lengths if length <= limit), default=0)

    def _default_chunk_tokens(self) -> int:
        if self.has_state:  # a state may be offered at the end of any block, and is of use only at a chunk's
            return self.block_tokens
        blocks = -(-kvmesh.CHUNK_TOKENS // self.block_tokens)
        # While decoding, a window's blocks would be recycled before a longer chunk was full.
        windows = [group.window_tokens // self.block_tokens for group in self.groups if group.window_tokens]
        return max(min([blocks, *windows]), 1) * self.block_tokens


def runs_of(groups: Sequence[PagedGroup], blocks: KVCacheBlocks, start: int, end: int) -> Runs:
    return {group.name: group.run(blocks, start, end) for group in groups}


def _check_model(config: VllmConfig, kv_config: specs.KVCacheConfig) -> None:
    if not kv_config.prefix_cacheable_group_ids:
        raise Uncacheable("it keeps no KV that another request could use")
    if kv_config.host_group_ids:
        raise Uncacheable("part of its KV cache is kept in host memory")
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise Uncacheable("prefill context parallelism is not supported")
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        raise Uncacheable("with an external launcher each rank has its own scheduler, and their hits could differ")
    if config.cache_config.kv_sharing_fast_prefill:
        raise Uncacheable("--kv-sharing-fast-prefill leaves part of a prompt's KV uncomputed")


def _paged(index: int, group_spec: specs.KVCacheSpec, interleave: int) -> PagedGroup:
    for spec in specs.iter_layer_specs(group_spec):
        if type(spec) not in _KNOWN:
            raise Uncacheable(f"its KV cache has layers of the unknown kind {type(spec).__name__}")
        if getattr(spec, "non_causal", False):
            raise Uncacheable("its attention is not causal, so a prefix's KV depends on what follows")
        if type(spec) is specs.MambaSpec and spec.mamba_cache_mode != "align":
            raise Uncacheable("its recurrent states are not kept; add --enable-prefix-caching --mamba-cache-mode align")
    # The layers of a group are paged alike, so the last speaks for all.
    block_tokens = resolve_dcp_kv_block_size(spec, interleave)
    return PagedGroup(index, block_tokens, _window_tokens(spec), type(spec) is specs.MambaSpec)


def _window_tokens(spec: specs.KVCacheSpec) -> int | None:
    if type(spec) in _WINDOWED:
        return int(spec.num_retained_tokens) + 1
    if type(spec) is specs.ChunkedLocalAttentionSpec:
        return int(spec.attention_chunk_size)
    return None
