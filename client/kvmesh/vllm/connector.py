"""vLLM's connector interface. There is an instance in the scheduler and in each worker, and each has its side."""

from collections import Counter
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvmesh.vllm.messages import Introduction, Report, Step
from kvmesh.vllm.metrics import Growth, PrometheusCounters, Stats
from kvmesh.vllm.scheduler import SchedulerSide
from kvmesh.vllm.settings import Settings
from kvmesh.vllm.uncached import Uncacheable, explain
from kvmesh.vllm.worker import WorkerSide

# Farthest first: the part of a hit that vLLM lacks is its end, which is the last to have come near.
_SOURCES = {
    "peer": CacheHitSource.P2P,
    "disk": CacheHitSource.DISK,
    "host": CacheHitSource.HOST,
    "gpu": CacheHitSource.HOST,
}


class KVMeshConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """For an engine that runs uncached, neither side is made and every call does nothing."""

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.of(vllm_config)
        self._scheduler: SchedulerSide | None = None
        self._worker: WorkerSide | None = None
        self._introduction: Introduction | None = None
        self._growth = Growth()

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # a hand-off pins its blocks, so preemption cannot spoil it

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """In BLHNC a block of all layers is one run of memory, but vLLM cannot split it to suit a kernel."""
        may_split = vllm_config.model_config.is_hybrid or vllm_config.cache_config.user_specified_block_size
        return None if may_split or vllm_config.device_config.device_type == "cpu" else "BLHNC"

    def shutdown(self) -> None:
        if side := self._scheduler or self._worker:
            side.close()

    # The scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Introduction]) -> None:
        if self._scheduler:  # vLLM repeats the handshake after a sleep
            return
        workers = sorted(metadata.values(), key=lambda worker: worker.rank)
        if refusals := [worker.refusal for worker in workers if worker.refusal]:
            explain("this engine", refusals[0])
        elif len({worker.shards for worker in workers}) > 1:
            explain("this engine", "its pipeline stages replicate their KV differently")
        else:
            self._scheduler = SchedulerSide(self._vllm_config, self._settings, self._kv_cache_manager, workers)

    def on_new_request(self, request: Request) -> None:
        if self._scheduler:
            self._scheduler.arrive(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.loadable(request, num_computed_tokens) if self._scheduler else 0
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        if self._scheduler:
            self._scheduler.admit(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[CacheHitSource, int]:
        tiers = self._scheduler.sources(request) if self._scheduler and num_external_tokens else {}
        sources: Counter[CacheHitSource] = Counter()
        for tier, source in _SOURCES.items():
            sources[source] += min(tiers.get(tier, 0), num_external_tokens - sources.total())
        return dict(+sources)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        return self._scheduler.plan(scheduler_output) if self._scheduler else Step()

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if self._scheduler:
            self._scheduler.hear(connector_output)

    def request_finished_all_groups(self, request: Request, block_ids: object) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request) if self._scheduler else None

    def has_pending_push_work(self) -> bool:
        return self._scheduler is not None and self._scheduler.needs_step

    def has_pending_block_frees(self) -> bool:
        return self._scheduler is not None and self._scheduler.pins.end_soon

    def reset_cache(self) -> bool:
        if self._scheduler:
            self._scheduler.reset()
        return True

    # A worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        try:
            self._worker = WorkerSide(self._vllm_config, self._settings, self._kv_cache_config, kv_caches)
        except Uncacheable as reason:
            self._introduction = Introduction(refusal=str(reason))

    def get_handshake_metadata(self) -> Introduction:
        if self._introduction is None:
            try:
                self._introduction = self._worker.introduce() if self._worker else Introduction(refusal="it has no KV")
            except Uncacheable as reason:
                self._introduction = Introduction(refusal=str(reason))
        return self._introduction

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.sleep()

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.wake()

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        if self._worker and kv_connector_metadata.fence:
            self._worker.finish_saves()

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.begin(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        """Loads have already started, with the step."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only when all its layers are loaded."""

    def save_kv_layer(self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: object) -> None:
        """Mamba layers and CUDA graphs skip this call, so all layers are saved after the forward pass."""

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.start_saves()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.finished_loads() if self._worker else KVConnectorTransferResults()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks() if self._worker else set()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report() if self._worker else None

    # Metrics

    def get_kv_connector_stats(self) -> Stats | None:
        if self._scheduler:
            return self._growth.of(self._scheduler.client.counters(), dict(self._scheduler.counts))
        return self._growth.of(self._worker.client.counters()) if self._worker else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: VllmConfig, metric_types: object, labelnames: object, per_engine_labelvalues: object
    ) -> PrometheusCounters:
        return PrometheusCounters(vllm_config, metric_types, labelnames, per_engine_labelvalues)
