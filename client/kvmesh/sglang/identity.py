"""All that decides a page's bytes, and that SGLang leaves out of its page hashes."""

import functools
import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sglang.srt import runtime_context

import kvmesh

_CONFIG_FILES = ("config.json", "params.json", "adapter_config.json")
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
_CHECKPOINT_FILES = (*_CONFIG_FILES, *_WEIGHT_FILES, "*.py", "*quant*.json", "*processor_config.json")
# The other formats take the weights from somewhere other than the checkpoint, or make them up.
_LOCAL_FORMATS = {"auto", "bitsandbytes", "fastsafetensors", "gguf", "layered", "mistral", "pt", "safetensors"}
_MODEL_SETTINGS = (
    "context_length",
    "dtype",
    "json_model_override_args",
    "kv_cache_dtype",
    "model_impl",
    "modelopt_quant",
    "qsa_indexer_dtype",
    "quantization",
    "rl_quant_profile",
)

_weight_updates = 0


def weight_updates() -> int:
    """Grows before the live weights change."""
    return _weight_updates


def identify(options: dict[str, Any]) -> tuple[str, str]:
    """The weights, and a digest of the server's settings. Raises InvalidRequest if they cannot be known."""
    weights, variant = options.get("weights"), options.get("variant", "")
    if runtime_context.publish_role() is None:  # the pools are in use without a server
        if not weights:
            raise kvmesh.InvalidRequest('no model is being served; give "weights" in the extra config')
        return weights, digest(version("sglang"), variant)

    _watch_weight_updates()
    model, draft = runtime_context.get_model(), runtime_context.get_spec()
    if not weights and (model.load_format not in _LOCAL_FORMATS or _weight_updates):
        raise kvmesh.InvalidRequest('the weights are not the checkpoint\'s; give "weights" in the extra config')
    # SGLang knows an adapter that is loaded at the start by its name and path alone. Later ones get random ids.
    adapters = [(one.lora_id, _fingerprint(one.lora_path)) for one in runtime_context.get_lora().lora_paths or ()]
    facts = [
        version("sglang"),
        variant,
        [getattr(model, name) for name in _MODEL_SETTINGS],
        _fingerprint(model.quantization_param_path),
        runtime_context.attention_backends(),
        runtime_context.get_mm().mm_process_config,
        draft.speculative_algorithm,
        _fingerprint(draft.speculative_draft_model_path, draft.speculative_draft_model_revision),
        sorted(adapters),
    ]
    return weights or _fingerprint(model.model_path, model.revision), digest(*facts)


def digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _fingerprint(source: str | None, revision: str | None = None) -> str:
    """Of a file, a folder or a downloaded model. Two machines may differ in which other files they downloaded."""
    if not source:
        return ""
    path = Path(source)
    if not path.exists():
        from huggingface_hub import try_to_load_from_cache

        folder = runtime_context.get_model().download_dir
        try:
            configs = [try_to_load_from_cache(source, name, folder, revision) for name in _CONFIG_FILES]
            path = next(Path(config).parent for config in configs if isinstance(config, str))
        except (StopIteration, ValueError):
            raise kvmesh.InvalidRequest(f'{source!r} is not on this machine; give "weights" instead') from None
    if path.is_file():
        return kvmesh.fingerprint(path)
    files = {file for pattern in _CHECKPOINT_FILES for file in path.glob(pattern)}
    if all(file.suffix in (".json", ".py") for file in files):
        raise kvmesh.InvalidRequest(f'{str(path)!r} holds no weights; give "weights" in the extra config')
    return kvmesh.fingerprint((file.name, kvmesh.fingerprint(file)) for file in files)


@functools.cache
def _watch_weight_updates() -> None:
    """SGLang tells a backend nothing of a live update. But each kind of update first selects the runners to change."""
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

    select_runners = SchedulerWeightUpdaterManager._select_runners

    @functools.wraps(select_runners)
    def noticing(*arguments: Any, **options: Any) -> Any:
        global _weight_updates
        _weight_updates += 1
        return select_runners(*arguments, **options)

    SchedulerWeightUpdaterManager._select_runners = noticing
