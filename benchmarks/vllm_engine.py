"""The measurements of vllm_connector.py, each on a real engine. This runs in vLLM's environment.

python -m benchmarks.vllm_engine MEASUREMENT TRANSFER_CONFIG
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from vllm import LLM, SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms import current_platform

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Whole chunks and 32 tokens more, so that every kind of hit leaves the same to compute.
HIT_PROMPT_TOKENS = 4096 + 32
RUNNING_REQUESTS = 64


class Engine:
    """In one process, but stepped as vLLM's engine core steps it: with a pause after a step that computed nothing."""

    def __init__(self, transfer_config: dict[str, Any], **arguments: Any) -> None:
        self.llm = LLM(
            MODEL,
            enforce_eager=True,
            skip_tokenizer_init=True,
            max_model_len=4608,
            kv_cache_memory_bytes=512 << 20,
            kv_transfer_config=transfer_config,
            **arguments,
        )
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.after_step: Callable[[bool, float], None] = lambda computed, cpu_s: None
        self._step, self.core.step_fn = self.core.step_fn, self._paced_step
        self.generate([prompt(300)], 2)

    def generate(self, prompts: list[list[int]], max_tokens: int) -> tuple[float, Any]:
        """The time that it took, and the first result. Saves have ended when it returns."""
        sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False)
        started = time.perf_counter()
        results = self.llm.generate([{"prompt_token_ids": one} for one in prompts], sampling, use_tqdm=False)
        elapsed_s = time.perf_counter() - started
        while self.core.scheduler.has_requests():
            self.core.step_fn()
        return elapsed_s, results[0]

    def _paced_step(self) -> Any:
        started = time.thread_time()
        outputs, computed = self._step()
        self.after_step(computed, time.thread_time() - started)
        if not computed:
            time.sleep(0.001)
        return outputs, computed


class Stopwatch:
    """Adds up the time spent in all of some connectors' calls."""

    def __init__(self, *connectors: object) -> None:
        self._total_s = 0.0
        for connector in connectors:
            for name in dir(connector):
                if not name.startswith("_") and callable(method := getattr(connector, name)):
                    setattr(connector, name, self._timed(method))

    def take_s(self) -> float:
        total_s, self._total_s = self._total_s, 0.0
        return total_s

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = method(*args, **kwargs)
            self._total_s += time.perf_counter() - started
            return result

        return timed


def prompt(tokens: int) -> list[int]:
    return random.choices(range(100, 40_000), k=tokens)


def hit(transfer_config: dict[str, Any]) -> dict[str, float]:
    """Time to first token from the connector and from vLLM's own prefix cache, in turns."""
    engine, tokens = Engine(transfer_config), prompt(HIT_PROMPT_TOKENS)
    cold_s, cold = engine.generate([tokens], 1)
    own, extra = [], []
    for _ in range(11):
        assert engine.llm.reset_prefix_cache()
        (loaded_s, loaded), (own_s, _) = engine.generate([tokens], 1), engine.generate([tokens], 1)
        assert loaded.num_cached_tokens == 4096 and loaded.outputs[0].token_ids == cold.outputs[0].token_ids
        own.append(own_s)
        extra.append(loaded_s - own_s)
    return {"cold_s": cold_s, "own_s": statistics.median(own), "extra_s": statistics.median(extra)}


def misses(transfer_config: dict[str, Any]) -> dict[str, float]:
    """The connector's share of the CPU: its calls, all other threads, and whole steps that only waited for it."""
    engine = Engine(transfer_config)
    stopwatch, spent = Stopwatch(engine.core.scheduler.connector, get_kv_transfer_group()), []

    def after_step(computed: bool, cpu_s: float) -> None:
        calls_s = stopwatch.take_s()
        spent.append(calls_s if computed else max(calls_s, cpu_s))

    engine.after_step = after_step
    process_s, thread_s = time.process_time(), time.thread_time()
    for lengths in ([1100], [300, 800, 550], [2100]):
        engine.generate([prompt(length) for length in lengths], 16)
    process_s, thread_s = time.process_time() - process_s, time.thread_time() - thread_s
    return {"share": (sum(spent) + process_s - thread_s) / process_s}


def scheduling(transfer_config: dict[str, Any]) -> dict[str, float]:
    """The scheduler's mean time in the connector for each decoding step. The model's size has no part in it."""
    engine = Engine(transfer_config, load_format="dummy", hf_overrides={"num_hidden_layers": 1}, block_size=32)
    scheduler = engine.core.scheduler
    stopwatch, steps = Stopwatch(scheduler.connector), []

    def after_step(computed: bool, _: float) -> None:
        calls_s = stopwatch.take_s()
        if computed and sum(request.num_output_tokens > 1 for request in scheduler.running) == RUNNING_REQUESTS:
            steps.append(calls_s)

    engine.after_step = after_step
    engine.generate([prompt(random.randrange(16, 2064)) for _ in range(RUNNING_REQUESTS)], 256)
    return {"step_s": statistics.mean(steps)}


if __name__ == "__main__":
    # A CPU worker does this at its start, and crashes if numba has been imported by then, as LMCache's connector does.
    current_platform.register_triton_kernel_overrides()
    type(current_platform).register_triton_kernel_overrides = lambda _: None
    measure = {"hit": hit, "misses": misses, "scheduling": scheduling}[sys.argv[1]]
    print("result", json.dumps(measure(json.loads(sys.argv[2]))), flush=True)
