"""The program behind VllmOffline. It runs in vLLM's environment, and each public method is a call."""

import json
import sys
import time
from multiprocessing.connection import Listener
from types import SimpleNamespace

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest


class Calls:
    def __init__(self, arguments):
        defaults = {"dtype": "float32", "enforce_eager": True, "max_model_len": 1024, "skip_tokenizer_init": True}
        self._llm = LLM(**defaults | {"kv_cache_memory_bytes": 256 << 20, "served_model_name": "model"} | arguments)
        self._core = self._llm.llm_engine.engine_core.engine_core
        if "pipeline_parallel_size" in arguments:
            # An eager CPU engine skips the dummy run in which later stages make their input buffers.
            self._llm.collective_rpc("execute_dummy_batch")
        self._settle()
        self._computed_tokens, schedule = 0, self._core.scheduler.schedule

        def counting(*args):
            output = schedule(*args)
            self._computed_tokens += output.total_num_scheduled_tokens
            return output

        self._core.scheduler.schedule = counting

    def generate(self, tokens, max_tokens=8, params=None, lora=None):
        sampling = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            ignore_eos=True,
            logprobs=0,
            detokenize=False,
            extra_args={"kv_transfer_params": params},
        )
        adapter, self._computed_tokens = lora and LoRARequest(*lora), 0
        (result,) = self._llm.generate({"prompt_token_ids": tokens}, sampling, lora_request=adapter, use_tqdm=False)
        self._settle()
        return SimpleNamespace(
            tokens=list(result.outputs[0].token_ids),
            logprob=result.outputs[0].cumulative_logprob,
            cached_tokens=len(tokens) + max_tokens - 1 - self._computed_tokens,
            params=result.kv_transfer_params,
        )

    def reset_prefix_cache(self, **options):
        return self._llm.reset_prefix_cache(**options)

    def load_weight(self, name, size, value):
        """Update one weight as training frameworks do, behind the engine's back."""
        import torch

        self._core.model_executor.driver_worker.get_model().load_weights([(name, torch.full((size,), value))])

    def _settle(self):
        """Step as a server would, until the connector has nothing in flight."""
        while self._core.scheduler.has_requests() or self._core.batch_queue:
            self._core.step_fn()
            time.sleep(0.001)


if __name__ == "__main__":
    calls = Calls(json.loads(sys.argv[2]))
    with Listener(f"\0{sys.argv[1]}") as listener:
        print("ready for calls", flush=True)
        with listener.accept() as connection:
            while True:
                name, args, kwargs = connection.recv()
                connection.send(getattr(calls, name)(*args, **kwargs))
