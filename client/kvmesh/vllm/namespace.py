"""All that decides the KV's bytes besides tokens and weights. Each text starts with what a person can compare."""

import hashlib
import json
import platform
from collections.abc import Mapping
from typing import Any

import torch
import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

_ORIGIN_KEYS = {"_name_or_path", "_commit_hash", "transformers_version"}
_MEDIA_SETTINGS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def variant_of(config: VllmConfig) -> str:
    """The settings that change what the same weights compute."""
    model, speculative = config.model_config, config.speculative_config
    draft = speculative.draft_model_config if speculative else None
    # A drafter with no model of its own, such as n-gram lookup, keeps no KV.
    drafter = (speculative.method, _model_settings(draft)) if draft not in (None, model) else None
    media = [getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS]
    summary = f"{model.dtype} {model.quantization or 'unquantized'}".removeprefix("torch.")
    return f"{summary} {digest(_model_settings(model), drafter, media)}"


def layout_of(config: VllmConfig, kv_config: KVCacheConfig, tensors: Mapping[str, torch.Tensor]) -> str:
    """How this worker's kernels arrange a block. The number of blocks is no part of it."""
    layers = config.compilation_config.static_forward_context
    backends = {name: layers[name].get_attn_backend().get_name() for name in sorted(tensors.keys() & layers.keys())}
    shapes = {name: (tensor.shape[1:], tensor.dtype) for name, tensor in tensors.items()}
    parallel, cache_dtype = config.parallel_config, config.cache_config.cache_dtype
    sharding = (
        parallel.tensor_parallel_size,
        parallel.decode_context_parallel_size,
        parallel.cp_kv_cache_interleave_size,
    )
    hardware = sorted({_hardware(tensor.device, cache_dtype) for tensor in tensors.values()})
    summary = [f"vllm-{vllm.__version__}", kv_config.kv_cache_layout, cache_dtype, *hardware]
    return " ".join([*summary, digest(kv_config.kv_cache_groups, backends, shapes, sharding)])


def _model_settings(model: ModelConfig) -> list[object]:
    settings = _without_origin(model.hf_config.to_dict())
    rope = str(getattr(model.hf_text_config, "rope_parameters", None))
    # These two kinds of RoPE choose their frequencies by the longest sequence that the engine allows.
    longest = model.max_model_len if "longrope" in rope or "dynamic" in rope else None
    return [settings, longest, model.dtype, model.disable_sliding_window]


def _without_origin(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): _without_origin(value[key]) for key in sorted(value, key=str) if key not in _ORIGIN_KEYS}


def _hardware(device: torch.device, cache_dtype: str) -> str:
    """CPU kernels, and GPU kernels for quantized KV, pack a block to suit the processor's instructions."""
    if device.type == "cpu":
        tiles = "-amx" if torch.cpu._is_amx_tile_supported() else ""
        return f"{platform.machine()}-{torch.backends.cpu.get_cpu_capability()}{tiles}"
    if device.type == "cuda" and cache_dtype != "auto":
        return "sm{}{}".format(*torch.cuda.get_device_capability(device))
    return device.type
