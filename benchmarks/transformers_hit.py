"""What `CachedModel` adds to the time to first token, beside transformers with the same KV already in hand."""

import copy
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, DynamicCache

import kvmesh
from benchmarks.report import Figure, publish
from kvmesh.transformers import CachedModel
from kvmesh.transformers.eligibility import cache_argument
from kvmesh_cli.demo import MODEL
from kvmesh_cli.local import LocalCluster

CACHED_TOKENS = 2048
NEW_TOKENS = 64


def median_ms(call: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        call()
        times.append((time.perf_counter() - started) * 1e3)
    return statistics.median(times)


@torch.no_grad()
def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = torch.randint(10, 40_000, (1, CACHED_TOKENS + NEW_TOKENS), generator=torch.Generator().manual_seed(0))
    options = {"inputs": prompt, "attention_mask": torch.ones_like(prompt), "max_new_tokens": 1}
    past, argument = DynamicCache(config=model.config), cache_argument(model)
    model(prompt[:, :CACHED_TOKENS], logits_to_keep=1, **{argument: past})
    pasts = [copy.deepcopy(past) for _ in range(5)]
    in_hand_ms = median_ms(lambda: model.generate(**options, **{argument: pasts.pop()}), len(pasts))
    cold_ms = median_ms(lambda: model.generate(**options), 3)

    with LocalCluster() as cluster, kvmesh.connect(cluster.node(host_memory="512MiB").socket) as client:
        cached, salts = CachedModel(model, client), iter("abc")
        miss_ms = median_ms(lambda: cached.generate(**options, salt=next(salts)), 3)
        hit_ms = median_ms(lambda: cached.generate(**options, salt="a"), 5)
        assert cached.last.reused_tokens == CACHED_TOKENS
    weights_gb = sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e9
    figures = [
        Figure("First token on a hit", hit_ms, "ms", "no cache", cold_ms, lower_is_better=True),
        Figure("First token on a hit", hit_ms, "ms", "KV in hand", in_hand_ms, lower_is_better=True),
        Figure("A miss, with its store", miss_ms, "ms", "no cache", cold_ms, lower_is_better=True),
        Figure("Fingerprint", weights_gb / median_ms(lambda: kvmesh.fingerprint(model), 3) * 1e3, "GB/s"),
    ]
    publish("transformers", figures)


if __name__ == "__main__":
    main()
