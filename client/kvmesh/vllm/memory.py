"""A worker's KV memory, as tensors whose first axis counts the scheduler's blocks."""

import torch
from vllm.v1.kv_cache_interface import KVCacheConfig, group_kernel_blocks

from kvmesh.vllm.paging import PagedGroup
from kvmesh.vllm.uncached import Uncacheable


def tensors_of(
    group: PagedGroup, kv_config: KVCacheConfig, kv_caches: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Only layers that own memory are listed, not those that read another layer's KV."""
    members = set(kv_config.kv_cache_groups[group.index].layer_names)
    tensors: dict[str, torch.Tensor] = {}
    for region in kv_config.kv_cache_tensors:
        if members.isdisjoint(region.layers):
            continue
        views = [group_kernel_blocks(kv_caches[name], kv_config.num_blocks) for name in region.layers]
        _check_placement(views, region.layer_stride, region.block_stride)
        if region.layer_stride < region.block_stride:
            tensors[region.layers[0]] = _across_layers(views, region.layer_stride)
        else:
            tensors.update(zip(region.layers, views, strict=True))
    return tensors


def _check_placement(views: list[torch.Tensor], layer_bytes: int, block_bytes: int) -> None:
    first = views[0]
    for layer, view in enumerate(views):
        alike = (view.shape, view.stride(), view.dtype) == (first.shape, first.stride(), first.dtype)
        placed = view.data_ptr() == first.data_ptr() + layer * layer_bytes
        if not (alike and placed and view.stride(0) * view.itemsize == block_bytes):
            raise Uncacheable("its KV tensors do not lie where vLLM's own plan puts them")


def _across_layers(views: list[torch.Tensor], layer_bytes: int) -> torch.Tensor:
    """One tensor for layers that lie side by side in each block, so that a block is copied in one run."""
    first = views[0]
    return first.as_strided(
        (len(first), len(views), *first.shape[1:]),
        (first.stride(0), layer_bytes // first.itemsize, *first.stride()[1:]),
    )
