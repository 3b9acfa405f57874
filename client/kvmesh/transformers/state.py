"""The identity of a live model, which its user can change between any two calls."""

import hashlib
import itertools
import json
from typing import Any

import torch
import transformers

import kvmesh
from kvmesh.transformers.eligibility import Uncacheable

_ROW_WORDS = 512
_PLAIN = (bool, int, float, str)
# Where PEFT keeps which adapters apply. Other private attributes are caches and bookkeeping.
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters")


class LiveWeights:
    """A model's fingerprint, taken again only when the weights have changed.

    Torch counts most writes, but not those through `.data` or under inference mode. So each call also sums every
    4 KiB of the weights, which reads them once, as one step of decoding does.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._stamps: list[tuple[object, ...]] = []
        self._sums: list[torch.Tensor] = []
        self._fingerprint = ""

    def fingerprint(self) -> str:
        named = list(itertools.chain(self._model.named_parameters(), self._model.named_buffers()))
        if any(tensor.is_meta for _, tensor in named):
            raise Uncacheable("some weights are offloaded")
        stamps = [_stamp(name, tensor) for name, tensor in named]
        sums = _sums([tensor for _, tensor in named])
        if stamps != self._stamps or not all(map(torch.equal, sums, self._sums)):
            try:
                self._fingerprint = kvmesh.fingerprint(self._model)
            except kvmesh.InvalidRequest as error:
                raise Uncacheable(str(error)) from None
            self._stamps, self._sums = stamps, sums
        return self._fingerprint


def _stamp(name: str, tensor: torch.Tensor) -> tuple[object, ...]:
    return name, id(tensor), tensor.dtype, tensor.shape, tensor.device, tensor.is_inference() or tensor._version


def _sums(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """One tensor for each device, so that comparing them waits for a GPU only once."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    while tensors:
        tensor = tensors.pop()
        if hasattr(tensor, "__tensor_flatten__"):
            tensors += (getattr(tensor, inner) for inner in tensor.__tensor_flatten__()[0])
            continue
        data = tensor.detach().to_dense().reshape(-1).contiguous().view(torch.uint8)
        if data.storage_offset() % 8:
            data = data.clone()
        whole = len(data) - len(data) % (8 * _ROW_WORDS)
        parts = by_device.setdefault(tensor.device, [])
        parts.append(data[:whole].view(torch.int64).view(-1, _ROW_WORDS).sum(1))
        if whole < len(data):
            parts.append(data[whole:])
    return [torch.cat(parts) for parts in by_device.values()]


def variant_of(model: Any) -> str:
    """A digest of all but the weights that decides the KV: the configuration, and what each module is set to."""
    config = {name: value for name, value in model.config.to_dict().items() if name != "_name_or_path"}
    device = model.device.type
    facts = [
        config,
        model.config._attn_implementation,
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        [(type(module).__name__, _settings_of(module)) for module in model.modules()],
    ]
    digest = hashlib.sha256(json.dumps(facts, default=_as_json).encode()).hexdigest()
    return f"transformers {transformers.__version__} {digest[:32]}"


def _settings_of(module: torch.nn.Module) -> dict[str, object]:
    if isinstance(module, transformers.PreTrainedModel):  # its own attributes tell where it was loaded from
        return {}
    return {
        name: value
        for name, value in vars(module).items()
        if (name[0] != "_" or name in _ADAPTER_SWITCHES) and _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, _PLAIN) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple | set):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)


def _as_json(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set) else str(value)
