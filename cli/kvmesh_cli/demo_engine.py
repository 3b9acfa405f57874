"""The demo's engine: `python -m kvmesh_cli.demo_engine MODEL SOCKET REPORT` answers one long prompt."""

import dataclasses
import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvmesh
from kvmesh.transformers import CachedModel

_DOCUMENT_TOKENS = 2020
_ANSWER_TOKENS = 16
_GOODS = ("lanterns", "ropes", "kettles", "maps", "anchors", "blankets", "compasses")
_PORTS = ("Lisbon", "Osaka", "Bergen", "Mombasa", "Halifax")


class _Stopwatch:
    """A streamer, which is given the prompt and then each new token."""

    def __init__(self) -> None:
        self.times_s: list[float] = []

    def put(self, _: object) -> None:
        self.times_s.append(time.perf_counter())

    def end(self) -> None:
        pass


def _prompt(tokenizer: Any, limit_tokens: int) -> Any:
    text = "This is the logbook of the cargo ship Marigold.\n"
    for day in itertools.count(1):
        text += f"On day {day} we loaded {day * 7 % 90 + 5} {_GOODS[day % 7]} in {_PORTS[day % 5]}.\n"
        if len(tokenizer.encode(text)) >= limit_tokens:
            break
    text += "What is the name of the ship?"
    if tokenizer.chat_template:
        turn = {"role": "user", "content": text}
        text = tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
    return tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids


def main(folder: str, socket: str, report: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    context_tokens = getattr(model.config, "max_position_embeddings", sys.maxsize)
    prompt = _prompt(tokenizer, min(_DOCUMENT_TOKENS, context_tokens - 128)).to(device)

    with kvmesh.connect(socket) as client, CachedModel(model, client) as cached:
        cached.generate(prompt[:, :16], max_new_tokens=2)  # so that neither run times torch's start-up
        stopwatch, started_s = _Stopwatch(), time.perf_counter()
        output = cached.generate(prompt, max_new_tokens=_ANSWER_TOKENS, do_sample=False, streamer=stopwatch)

    tokens = output[0, prompt.shape[1] :].tolist()
    result = {
        **dataclasses.asdict(cached.last),
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "prompt_tokens": prompt.shape[1],
        "first_token_s": stopwatch.times_s[1] - started_s,
        "tokens": tokens,
        "answer": tokenizer.decode(tokens, skip_special_tokens=True),
    }
    Path(report).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
