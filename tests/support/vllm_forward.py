"""A forward pass whose KV is a hash of all that real KV depends on, and which checks every byte that it attends to."""

import random
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from vllm.v1.kv_cache_interface import MambaSpec, group_kernel_blocks


@dataclass
class Piece:
    """One request's part of a step: positions from `start` to the end of `values`."""

    request: object
    tables: tuple
    start: int
    values: np.ndarray
    sampled: list


class Forward:
    """Samples tokens, and accepts or rejects drafts. Like a real runner, it is ahead of an asynchronous scheduler."""

    def __init__(self, drafts):
        self._drafts = drafts
        self._random = random.Random(0)
        self._positions = {}

    def prepare(self, output, scheduler, workers):
        cached = output.scheduled_cached_reqs
        self._positions |= {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        self._positions |= {request_id: starts[request_id] for request_id in cached.resumed_req_ids}
        return [self._piece(request_id, output, scheduler, workers) for request_id in output.num_scheduled_tokens]

    def _piece(self, request_id, output, scheduler, workers):
        request, start = scheduler.requests[request_id], self._positions[request_id]
        drafts = len(output.scheduled_spec_decode_tokens.get(request_id, ()))
        end = start + output.num_scheduled_tokens[request_id]
        accepted = self._random.randint(0, drafts)
        valid = self._positions[request_id] = end - drafts + accepted
        request.computed += end - start
        tokens, values = _true_sequence(request, workers, valid + 1)
        sampled = tokens[valid - accepted : valid + 1] if valid >= request.num_tokens else []
        rejected = [self._random.getrandbits(32) for _ in range(end - valid)]
        tables = scheduler.kv_cache_manager.get_block_ids(request_id)
        return Piece(request, tables, start, np.array(values[:valid] + rejected, np.uint32), sampled)


def _true_sequence(request, workers, length):
    lora = request.lora_request and [worker.add_lora(request.lora_request) for worker in workers].pop()
    value = zlib.crc32(repr((workers[0].model.weight.tolist(), request.cache_salt, lora)).encode())
    media = {item.mm_position.offset: item.identifier for item in request.mm_features}
    tokens, values = list(request.all_token_ids), []
    for position in range(length):
        if position == len(tokens):
            tokens.append(100 + value % 1000)
        value = zlib.crc32(f"{tokens[position]}{media.get(position, '')}".encode(), value)
        values.append(value)
    return tokens, values


class Pages:
    """One rank's KV tensors, read and written through vLLM's own views of them."""

    def __init__(self, kv_config, kv_caches, shard):
        self._layers = []
        for index, group in enumerate(kv_config.kv_cache_groups):
            for name in group.layer_names:
                spec = getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(name, group.kv_cache_spec)
                view = group_kernel_blocks(kv_caches[name].view(torch.uint8), kv_config.num_blocks).numpy()
                # Blocks, kernel blocks, tokens, heads, words.
                words = (view if view.ndim == 5 else view[:, None]).view(np.uint32).transpose(0, 1, 3, 2, 4)
                noise = np.random.default_rng(zlib.crc32(f"{name} {shard}".encode()))
                self._layers.append(
                    (index, spec, words, noise.integers(1 << 32, size=words.shape[3:], dtype=np.uint32))
                )

    def zero(self, blocks):
        for _, _, words, _ in self._layers:
            words[list(blocks or ())] = 0

    def compute(self, piece):
        start, end = piece.start, len(piece.values)
        for index, spec, words, noise in self._layers:
            if isinstance(spec, MambaSpec):
                read, written = np.arange(max(start - 1, 0), start), np.array([end - 1])
            else:
                read, written = np.arange(_first_attended(spec, start), start), np.arange(start, end)
            table = np.array(piece.tables[index])
            right = words[_slots(table, read, spec, words)] == piece.values[read, None, None] ^ noise
            assert right.all(), f"group {index} has wrong KV at {read[~right.all((1, 2))]}"
            words[_slots(table, written, spec, words)] = piece.values[written, None, None] ^ noise


def _first_attended(spec, position):
    if chunk := getattr(spec, "attention_chunk_size", None):
        return position // chunk * chunk
    return max(position - window + 1, 0) if (window := getattr(spec, "sliding_window", None)) else 0


def _slots(table, positions, spec, words):
    if isinstance(spec, MambaSpec) and spec.mamba_cache_mode != "align":
        positions = positions * 0
    within = positions % spec.block_size % (words.shape[1] * words.shape[2])
    return table[positions // spec.block_size], *divmod(within, words.shape[2])
