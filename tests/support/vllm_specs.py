"""Models for the rig, as lists of vLLM's own cache specs, and prompts for them."""

import random

import torch
from vllm.v1 import kv_cache_interface as specs


def attention(kind=specs.FullAttentionSpec, **fields):
    return kind(**{"block_size": 16, "num_kv_heads": 2, "head_size": 8, "dtype": torch.float16} | fields)


def state(mode="align"):
    # vLLM pads a state to the attention page's size.
    return specs.MambaSpec(64, ((3, 64), (4, 64)), (torch.float32,) * 2, 4096, mamba_cache_mode=mode)


FULL = [attention()] * 4
FP8 = [attention(dtype=torch.uint8, kv_quant_mode=specs.KVQuantMode.FP8_PER_TENSOR)] * 4
MLA = [attention(specs.MLAAttentionSpec, num_kv_heads=1, head_size=32, max_tp_shards=1)] * 4
MLA_WITH_INDEXER = [MLA[0], attention(specs.MLAAttentionSpec, num_kv_heads=1, head_size=8, max_tp_shards=1)] * 2
WINDOW = [attention(specs.SlidingWindowSpec, sliding_window=128), attention()] * 2
LOCAL = [attention(specs.ChunkedLocalAttentionSpec, attention_chunk_size=512), attention()] * 2
MAMBA = [state(), state(), attention(block_size=64)] * 2


def prompt(length):
    """Tokens that no other test has used."""
    return [random.SystemRandom().randrange(2000, 4000) for _ in range(8)] + list(range(100, 92 + length))
