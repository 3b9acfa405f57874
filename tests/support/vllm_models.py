"""Small real models, and stand-ins for the hybrid ones, as folders that vLLM can load."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

_FILES = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


def smollm():
    return _download("HuggingFaceTB/SmolLM2-135M-Instruct")


def gpt2():
    return _download("openai-community/gpt2")


def sliding_window(folder):
    """SmolLM2's first layers, alternately with a window of 256 tokens and with full attention."""
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(smollm(), num_hidden_layers=4).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "ministral", "architectures": ["MinistralForCausalLM"], "sliding_window": 256}
    config["layer_types"] = ["sliding_attention", "full_attention"] * 2
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def mamba(folder):
    """Mamba2 and attention layers with random weights, large enough that the state decides the next token."""
    import torch
    from transformers import GraniteMoeHybridConfig, GraniteMoeHybridForCausalLM

    torch.manual_seed(0)
    config = GraniteMoeHybridConfig(
        vocab_size=4096,
        hidden_size=128,
        intermediate_size=256,
        shared_intermediate_size=256,
        num_hidden_layers=4,
        layer_types=["mamba", "attention"] * 2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=0,
        mamba_n_heads=4,
        mamba_d_head=64,
        mamba_d_state=64,
        initializer_range=0.2,
    )
    GraniteMoeHybridForCausalLM(config).save_pretrained(folder)
    return folder


def _download(name):
    paths = [Path(hf_hub_download(name, file)) for file in _FILES]
    return paths[0].parent
