"""One of SGLang's host pools, registered with a node. A page is a block, and also a chunk."""

from concurrent.futures import Future
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

import kvmesh
from kvmesh.sglang.identity import digest

# What tells apart pages of equal size. Each kind of pool has some of these.
_GEOMETRY = (
    "layout",
    "dtype",
    "layer_num",
    "start_layer",
    "head_num",
    "head_dim",
    "v_head_dim",
    "head_group_num",
    "kv_cache_dim",
    "kv_lora_rank",
    "temporal_dtype",
    "temporal_state_shape",
    "conv_state_shapes",
)


class HostPool:
    """`trailing` pools (a window, a recurrent state) keep only some of a prefix's pages, each useful on its own."""

    def __init__(self, client: kvmesh.Client, pool: Any, page_tokens: int, trailing: bool, **identity: Any) -> None:
        self._pool = pool  # keeps the memory alive
        self._page_tokens = page_tokens
        self._trailing = trailing
        runs = _runs_of(pool)
        identity["variant"] += f" {digest(type(pool).__name__, [getattr(pool, name, None) for name in _GEOMETRY])}"
        self._cache = client.register(
            runs,
            block_tokens=page_tokens,
            chunk_tokens=page_tokens,
            token_axis=None,
            groups=[kvmesh.Group("pages", tuple(range(len(runs))), state=trailing)],
            **identity,
        )

    def present(self, keys: list[str]) -> list[bool]:
        with self._cache.lookup(hashes=keys) as hit:
            lengths = set(hit.lengths)
        return [page * self._page_tokens in lengths for page in range(1, len(keys) + 1)]

    def get(self, keys: list[str], indices: torch.Tensor) -> list[bool]:
        pages, size = self._pages(keys, indices), self._page_tokens
        with self._cache.lookup(hashes=keys) as hit:
            if not self._trailing:
                return _leading(self._cache.retrieve(hit, pages).result() // size, len(keys))
            loads: dict[int, Future[int]] = {
                length: self._cache.retrieve(hit, pages, limit_tokens=length) for length in hit.lengths
            }
            loaded = {length for length, load in loads.items() if load.result() == length}
        return [page * size in loaded for page in range(1, len(keys) + 1)]

    def set(self, keys: list[str], indices: torch.Tensor, before: list[str]) -> list[bool]:
        """`before` ends with the key of the previous page, if SGLang tells it: then that page outlasts these."""
        parent = before[-1:]
        pages = [*(None for _ in parent), *self._pages(keys, indices)]
        stored = self._cache.store(None, pages, hashes=parent + keys, skip_tokens=len(parent) * self._page_tokens)
        pages_stored = stored.result() // self._page_tokens - len(parent)
        return _leading(pages_stored, len(keys)) if pages_stored == len(keys) else self.present(keys)

    def _pages(self, keys: list[str], indices: torch.Tensor) -> list[int]:
        size = self._pool.page_size
        if len(indices) != len(keys) * size or (indices[::size] % size).any():
            raise kvmesh.InvalidRequest(f"{len(indices)} host indices are not {len(keys)} whole pages of {size}")
        pages: list[int] = (indices[::size] // size).tolist()
        return pages


def _leading(good: int, total: int) -> list[bool]:
    return [page < good for page in range(total)]


def _runs_of(pool: Any) -> list[npt.NDArray[np.uint8]]:
    """An array of [pages, bytes] for each run in a page. The pool says where they lie, so any layout works."""
    if getattr(pool, "shard_size", 1) > 1:
        raise kvmesh.InvalidRequest("its pages are interleaved across ranks")
    size, pages = pool.page_size, pool.size // pool.page_size
    if pool.get_page_buffer_meta(torch.arange(size)) is None:
        return [np.zeros((pages, 1), np.uint8)]  # its KV is all in side pools, and a byte marks each page as stored
    (first, sizes), (second, _), (last, _) = (
        pool.get_page_buffer_meta(torch.arange(size) + page * size) for page in (0, min(1, pages - 1), pages - 1)
    )
    strides = np.subtract(second, first)
    if not np.array_equal(first + strides * (pages - 1), last):
        raise kvmesh.InvalidRequest("its pages are not evenly spaced")
    runs = zip(first, sizes, strides.tolist(), strict=True)
    return [kvmesh.bytes_at(address, [pages, length], [stride or length, 1]) for address, length, stride in runs]
