"""Which models and calls have KV that depends on the tokens before it and on nothing else."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer

# Arguments that only choose among tokens, or watch them.
_HARMLESS_ARGUMENTS = {
    "attention_mask",
    "generation_config",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}
# Settings under which generate() needs another cache, or the whole prompt, or other tokens than it was given.
_HARMFUL_SETTINGS = (
    "assistant_early_exit",
    "cache_implementation",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "is_assistant",
    "output_attentions",
    "output_hidden_states",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
_KNOWN_SETTINGS = frozenset(vars(GenerationConfig()))


class Uncacheable(Exception):
    """The call must run without the cache. The message says why."""


def check_call(model: Any, input_ids: Any, arguments: dict[str, Any]) -> int:
    """Return how many rows generate() will make of the prompt."""
    for name, value in arguments.items():
        if value is not None and name not in _HARMLESS_ARGUMENTS and name not in _KNOWN_SETTINGS:
            raise Uncacheable(f"the argument {name!r} is not part of a key")
    if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2 or len(input_ids) != 1:
        raise Uncacheable("the input is not a batch of one prompt")

    settings = {**_set_in(model.generation_config), **_set_in(arguments.get("generation_config")), **arguments}
    for name in _HARMFUL_SETTINGS:
        if settings.get(name):
            raise Uncacheable(f"{name} is set")
    if not settings.get("use_cache", True) or (settings.get("num_beam_groups") or 1) > 1:
        raise Uncacheable("use_cache is off, or num_beam_groups is set")
    if _is_padded(input_ids, settings):
        raise Uncacheable("the prompt is padded or masked")
    return max(settings.get("num_beams") or 1, settings.get("num_return_sequences") or 1)


def _set_in(config: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(config).items() if value is not None} if config else {}


def _is_padded(input_ids: torch.Tensor, settings: dict[str, Any]) -> bool:
    if (mask := settings.get("attention_mask")) is not None:
        return bool(mask.shape != input_ids.shape or (mask != 1).any())
    # Given no mask, generate() masks the padding token unless it also ends a text.
    padding, ends = settings.get("pad_token_id"), settings.get("eos_token_id")
    if padding is None or (ends is not None and (torch.as_tensor(ends) == padding).any()):
        return False
    return bool((input_ids == padding).any())


def check_model(model: Any) -> None:
    """The checks that are cheap enough for every call."""
    if model.config.is_encoder_decoder or model.config.get_text_config(decoder=True) is not model.config:
        raise Uncacheable("the model is not a plain text decoder")
    layers = DynamicCache(config=model.config).layers
    if others := {type(layer).__name__ for layer in layers if type(layer) is not DynamicLayer}:
        raise Uncacheable(f"the model's cache has layers of type {', '.join(sorted(others))}")
    if getattr(model, "_tp_size", None):
        raise Uncacheable("the model is tensor-parallel")
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            raise Uncacheable("an adapter is not a plain LoRA")
    for module in model.modules():
        if module.training:
            raise Uncacheable("the model is in training mode; call model.eval()")
        if any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope")):
            raise Uncacheable("the model's RoPE changes with the length of the prompt")
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not str(getattr(hook, "__module__", "")).startswith("transformers."):
                raise Uncacheable("a forward hook may change the KV")


def cache_argument(model: Any) -> str:
    """What this model calls its cache. Transformers renamed it, and a model with its own code may not have."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    parameters = inspect.signature(inner.forward).parameters
    for name in ("cache", "past_key_values"):
        if name in parameters:
            return name
    raise Uncacheable("the model takes no KV cache")


def probe(model: Any) -> list[torch.Tensor]:
    """Run two short prompts, to see that the model is causal and what its KV looks like."""
    past = DynamicCache(config=model.config)
    prompts = torch.tensor([[5, 6], [5, 7]], device=model.device)
    try:
        with torch.no_grad():
            model(input_ids=prompts, use_cache=True, **{cache_argument(model): past})
    except (AttributeError, TypeError, ValueError) as error:
        raise Uncacheable(f"the model does not run on a DynamicCache: {error}") from None
    tensors = kv_of(past)
    if not tensors or any(kv is None or kv.ndim != 4 or (len(kv), kv.shape[2]) != (2, 2) for kv in tensors):
        raise Uncacheable("the model does not keep one key and value for each token and layer")
    if len({kv.device for kv in tensors}) > 1 or tensors[0].device.type not in ("cpu", "cuda"):
        raise Uncacheable("the KV is not on the CPU or on one GPU")
    for kv in tensors:
        one, other = kv[:, :, 0].float()
        if (one - other).norm() > 1e-4 * one.norm():
            raise Uncacheable("the KV of a token depends on later tokens")
    return tensors


def kv_of(past: Any) -> list[torch.Tensor]:
    """Each layer's keys, then its values, as [rows, heads, tokens, dim]."""
    return [tensor for layer in past.layers for tensor in (layer.keys, layer.values)]
