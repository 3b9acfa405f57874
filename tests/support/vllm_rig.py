"""An engine with no model: vLLM's own planner, allocator, scheduler, connector mixin and aggregator, in this process.

Only the forward pass is ours (vllm_forward.py). It fails the test if it ever reads KV that is not right.
"""

import copy
import functools
import itertools
import pickle
import time
from collections import Counter, deque
from types import SimpleNamespace

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, SpeculativeConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.models import registry
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

import kvmesh
from support import vllm_models
from support.vllm_forward import Forward, Pages
from support.vllm_processes import ENVIRONMENT, transfer_config
from support.waiting import until

# vLLM inspects a model in a subprocess, by default of this Python, which does not have vLLM on its path.
registry._SUBPROCESS_COMMAND[0] = str(ENVIRONMENT.PYTHON)

_request_ids = itertools.count()


class Model(torch.nn.Module):
    """With no weight, it is like a layer whose weights the CPU kernels have packed away."""

    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([weight] if weight else []), requires_grad=False)
        self.cpu_linear = None

    def load_weights(self, weight):
        self.weight.data[0] = weight


class Worker(WorkerBase):
    def __init__(self, config, kv_config, rank, weight):
        self.rank, self.model, self.model_config, self.adapters = rank, Model(weight), config.model_config, {}
        self.model_runner = SimpleNamespace(lora_manager=SimpleNamespace(_load_adapter=self._load_adapter))
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, kv_config)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        kv_caches = allocate_kv_cache(kv_config, torch.device("cpu"), layout, config.kernel_block_sizes)
        self.pages = Pages(kv_config, kv_caches, rank // kv_config.kv_tp_replicas)
        self.connector.register_kv_caches(kv_caches)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def add_lora(self, lora):
        if lora.lora_int_id not in self.adapters or lora.load_inplace:
            self.model_runner.lora_manager._load_adapter(lora)
        return self.adapters[lora.lora_int_id]

    def _load_adapter(self, lora_request):
        self.adapters[lora_request.lora_int_id] = kvmesh.fingerprint(lora_request.lora_path)


class Engine:
    """`layers` is a list of cache specs. `sockets` has one node for all, or one for each rank; the first is also the
    scheduler's. `change` may edit the VllmConfig."""

    def __init__(self, sockets, layers, *, blocks=256, tp=1, pp=1, weight=1, change=None, settings=None, **options):
        config = self.config = _config(blocks, tp, pp, layers, **options)
        if change:
            change(config)
        specs = {f"model.layers.{index}.attn": spec for index, spec in enumerate(layers)}
        stages = [dict(list(specs.items())[s * len(specs) // pp : (s + 1) * len(specs) // pp]) for s in range(pp)]
        kv_configs, kv_config, block_sizes = _plan(config, [stage for stage in stages for _ in range(tp)])
        sockets = sockets if isinstance(sockets, list) else [sockets] * len(kv_configs)
        transfer = KVTransferConfig(**transfer_config(**(settings or {})))

        def beside(socket):
            own = copy.copy(config)
            own.kv_transfer_config = copy.deepcopy(transfer)
            own.kv_transfer_config.kv_connector_extra_config["socket"] = str(socket)
            return own

        self.workers = [Worker(beside(sockets[r]), kv_configs[r], r, weight) for r in range(len(kv_configs))]
        self._depth = 2 if config.scheduler_config.async_scheduling else pp
        kind = AsyncScheduler if config.scheduler_config.async_scheduling else Scheduler
        manager = StructuredOutputManager(config)
        self.scheduler = kind(beside(sockets[0]), kv_config, manager, *block_sizes, log_stats=True)
        self.connector, self.pool = self.scheduler.connector, self.scheduler.kv_cache_manager.block_pool
        self.handshake()
        self._aggregator = KVOutputAggregator.from_connector(self.connector, len(self.workers))
        self._hasher = kv_cache_utils.get_request_block_hasher(block_sizes[1], sha256)
        self._forward, self._queue, self._requests = Forward(config.num_speculative_tokens), deque(), {}
        self.counts = Counter()

    def handshake(self):
        introductions = {divmod(w.rank, 1000): w.connector.get_handshake_metadata() for w in self.workers}
        self.connector.set_xfer_handshake_metadata_pp_aware(_sent(introductions))

    def wait_attached(self):
        sides = [self.connector._scheduler, *(worker.connector._worker for worker in self.workers)]
        until(lambda: all(side.client.attached for side in sides))
        self.drain()
        return self

    def add(self, tokens, max_tokens=2, params=None, sampling=None, **extras):
        extra_args = {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=extra_args, **(sampling or {}))
        request = Request(f"r{next(_request_ids)}", list(tokens), sampling, None, block_hasher=self._hasher, **extras)
        request.computed, request.response_params = 0, None
        self._requests[request.request_id] = request
        self.scheduler.add_request(request)
        return request

    def run(self, tokens, *args, **kwargs):
        """A request from start to end. Its `computed` counts the tokens that went through the forward pass."""
        request = self.add(tokens, *args, **kwargs)
        self.drain()
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return request

    def reused(self, tokens, **kwargs):
        """How many of a prompt's tokens were not computed."""
        return len(tokens) - self.run(tokens, 1, **kwargs).computed

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def step_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def drain(self):
        self.step_until(lambda: not (self.scheduler.has_requests() or self._queue))
        assert self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1

    def step(self):
        output = self.scheduler.schedule() if self.scheduler.has_requests() else None
        if output:
            self._queue.append((output, self._execute(output)))
        if self._queue and not (output and output.total_num_scheduled_tokens and len(self._queue) < self._depth):
            self._collect(*self._queue.popleft())
        if not (output and output.total_num_scheduled_tokens):
            time.sleep(0.001)

    def close(self):
        for connector in (self.connector, *(worker.connector for worker in self.workers)):
            connector.shutdown()

    def _execute(self, output):
        work = self._forward.prepare(output, self.scheduler, self.workers)
        ids = [piece.request.request_id for piece in work]
        results = []
        for worker in self.workers:
            received = copy.copy(output)
            received.kv_connector_metadata = _sent(output.kv_connector_metadata)
            kv_transfer_state._KV_CONNECTOR_AGENT = worker.connector
            worker.connector.handle_preemptions(received.kv_connector_metadata)
            worker.pages.zero(output.new_block_ids_to_zero)
            connector_calls = KVConnectorModelRunnerMixin.maybe_get_kv_connector_output(received)
            with set_forward_context(None, self.config), connector_calls as kv_output:
                for piece in work:
                    worker.pages.compute(piece)
            sampled = [list(piece.sampled) for piece in work]
            index = {request_id: row for row, request_id in enumerate(ids)}
            results.append(ModelRunnerOutput(ids, index, sampled, kv_connector_output=_sent(kv_output)))
        return self._aggregator.aggregate(results)

    def _collect(self, output, result):
        for outputs in self.scheduler.update_from_output(output, result).values():
            for one in outputs.outputs:
                self._requests[one.request_id].response_params = one.kv_transfer_params
            if stats := outputs.scheduler_stats:
                self.counts.update(stats.kv_connector_stats or {})
        if (drafts := self.config.num_speculative_tokens) and not self.config.scheduler_config.async_scheduling:
            self.scheduler.update_draft_token_ids(DraftTokenIds(result.req_ids, [[1] * drafts for _ in result.req_ids]))


def _sent(message):
    return pickle.loads(pickle.dumps(message))


@functools.cache
def _base_config():
    arguments = EngineArgs(model=str(vllm_models.smollm()), skip_tokenizer_init=True, enforce_eager=True)
    arguments.max_model_len, arguments.served_model_name = 2048, "model"
    config = arguments.create_engine_config()
    register_all_kvcache_specs(config)
    kv_cache_utils.init_none_hash(sha256)
    return config


def _config(blocks, tp, pp, layers, layout="LBNHC", asynchronous=False, drafter=None, step_tokens=512, split=None):
    """The CPU platform forbids much of this, so it is set after vLLM's checks."""
    config = copy.deepcopy(_base_config())
    cache, parallel, scheduling = config.cache_config, config.parallel_config, config.scheduler_config
    cache.num_gpu_blocks_override, cache.kv_cache_layout = blocks, layout
    cache.block_size = min(spec.block_size for spec in layers)
    cache.mamba_cache_mode = next((spec.mamba_cache_mode for spec in layers if hasattr(spec, "shapes")), "none")
    cache.enable_prefix_caching = all(getattr(spec, "mamba_cache_mode", "align") == "align" for spec in layers)
    parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.world_size = tp, pp, tp * pp
    scheduling.async_scheduling, scheduling.disable_hybrid_kv_cache_manager = asynchronous, False
    scheduling.max_num_batched_tokens = scheduling.max_num_scheduled_tokens = step_tokens
    config.kv_transfer_config = KVTransferConfig(**transfer_config())
    config.kernel_block_sizes = split and [split]
    if drafter:
        config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=3)
        config.speculative_config.method = drafter
    return config


def _plan(config, specs):
    """What EngineCore._initialize_kv_caches does."""
    groups = kv_cache_planning.get_global_kv_cache_groups(config, specs)
    kv_configs = kv_cache_planning.get_kv_cache_configs(config, specs, [1 << 30] * len(specs), groups)
    kv_config = kv_cache_utils.generate_scheduler_kv_cache_config(kv_configs)
    config.cache_config.num_gpu_blocks = kv_config.num_blocks
    block_sizes = kv_cache_utils.resolve_kv_cache_block_sizes(kv_config, config)
    alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(kv_config, config, *block_sizes)
    for one in (*kv_configs, kv_config):
        one.kv_cache_layout = config.cache_config.kv_cache_layout
        one.hash_block_size, one.cache_hit_alignment_tokens = block_sizes[1], alignment
    return kv_configs, kv_config, block_sizes
