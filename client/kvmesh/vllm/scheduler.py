"""The scheduler's side of the connector. No call here waits for the node, a file or a worker.

Every load is asynchronous. A synchronous one that failed would let the forward pass run on garbage, and a hybrid
model has no way to report it.
"""

import contextlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

import kvmesh
from kvmesh.vllm.adapters import AdapterFiles
from kvmesh.vllm.allocations import Allocations
from kvmesh.vllm.epochs import Epochs
from kvmesh.vllm.hand_off import HandOffs
from kvmesh.vllm.hooks import around_calls
from kvmesh.vllm.messages import Adapter, Introduction, Load, Naming, Step
from kvmesh.vllm.paging import Paging, runs_of
from kvmesh.vllm.pins import Pins
from kvmesh.vllm.saver import Saver
from kvmesh.vllm.sequence import Sequence
from kvmesh.vllm.settings import Settings
from kvmesh.vllm.uncached import Uncacheable, explain

_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class SchedulerSide:
    def __init__(
        self, config: VllmConfig, settings: Settings, blocks: KVCacheManager, workers: list[Introduction]
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.pins = Pins(blocks.block_pool, len(workers))
        self._paging = Paging(config, blocks.kv_cache_config, settings.chunk_tokens)
        self._shards = workers[0].shards
        self._epochs = Epochs(config.model_config.served_model_name, workers)
        self.client = kvmesh.connect(settings.socket, required=False)
        self._hand_offs = HandOffs(self._paging, self.client, blocks.block_pool.hash_block_size)
        self._saver = Saver(self._paging, blocks, self.pins, self._hand_offs, self.counts)
        self._adapters = AdapterFiles()
        self._allocations = Allocations()
        self._sequences: dict[str, Sequence] = {}
        self._awaiting_adapter: dict[str, Future[Adapter]] = {}
        self._loads: list[Load] = []
        self._naming = self._epochs.naming
        total_blocks = blocks.block_pool.num_gpu_blocks - 1
        engine = kvmesh.Engine(settings.engine_id, settings.role, settings.engine_url, total_blocks=total_blocks)
        self._view = self._open(self._naming, engine)
        around_calls(blocks, "reset_prefix_cache", self._reset_pool)

    @property
    def needs_step(self) -> bool:
        return bool(self.pins) or self._epochs.needs_step

    def arrive(self, request: Request) -> None:
        if request.lora_request is None:
            self._track(request, None)
        else:
            self._awaiting_adapter[request.request_id] = self._adapters.identify(request.lora_request)
            self._identify(request)

    def loadable(self, request: Request, local_tokens: int) -> int | None:
        """How many tokens can be loaded beyond those that vLLM has. None until that is known."""
        if not self._identify(request):
            return None
        sequence = self._sequences.get(request.request_id)
        if sequence is None or request.skip_reading_prefix_cache:
            return 0
        sequence.local_tokens = local_tokens
        if hand_off := self._hand_offs.incoming.get(request.request_id):
            return max(hand_off.prefix.tokens - local_tokens, 0)
        if not self._worth_asking(sequence):
            return 0
        if (hit := sequence.look_up(self._view)) is None:
            return None
        return max(self._paging.loadable(hit, request.num_tokens) - local_tokens, 0)

    def admit(self, request: Request, blocks: KVCacheBlocks, external_tokens: int) -> None:
        request_id = request.request_id
        if (sequence := self._sequences.get(request_id)) is None:
            return
        hit, hand_off = sequence.hit, self._hand_offs.incoming.get(request_id)
        # For a decoder's node everything is offered again: the nodes know which chunks need not travel.
        if hit is not None and request_id not in self._hand_offs.outgoing:
            sequence.saved_tokens = hit.tokens
        if not external_tokens:
            self._end_load(sequence)
            return
        source = (hand_off.ticket, hand_off.prefix) if hand_off else hit
        assert source is not None
        start = sequence.local_tokens
        end = sequence.loading_tokens = start + external_tokens
        runs = runs_of(self._paging.groups, blocks, start, end)
        self._loads.append(Load(request_id, source, runs, start, end, sequence.adapter))

    def sources(self, request: Request) -> dict[str, int]:
        """The tokens of the hit that is being loaded, by tier."""
        sequence = self._sequences[request.request_id]
        if request.request_id in self._hand_offs.incoming or (hit := sequence.hit) is None:
            return {"peer": sequence.loading_tokens}
        return dict(hit.sources)

    def plan(self, output: SchedulerOutput) -> Step:
        step = Step(self._loads, fills_pool=bool(self._loads or output.total_num_scheduled_tokens))
        self._loads = []
        self._saver.plan(output, self._sequences, self._view)
        self._allocations.report(output, self._view)
        self._epochs.instruct(step)
        self.pins.instruct(step)
        return step

    def hear(self, output: KVConnectorOutput) -> None:
        for request_id in output.finished_recving or ():
            if sequence := self._sequences.get(request_id):
                self._loaded(sequence)
        if report := output.kv_connector_worker_meta:
            self.pins.acknowledge(report.saved)
            self._hand_offs.nodes |= report.nodes
            self._epochs.hear(report)
            self._follow_naming()

    def finish(self, request: Request) -> dict[str, Any] | None:
        request_id = request.request_id
        self._awaiting_adapter.pop(request_id, None)
        self._allocations.finish(request_id, self._view)
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return None
        if not sequence.loading_tokens:  # vLLM counts tokens as computed while they are still being loaded
            self._saver.save(sequence, request.num_computed_tokens - request.num_in_flight_tokens, last=True)
        self._end_load(sequence)
        return self._hand_offs.end_outgoing(request_id, self._view, answered=request.status in _ANSWERED)

    def reset(self) -> None:
        self._epochs.reset()
        self._follow_naming()

    def close(self) -> None:
        self._adapters.close()
        self.client.close()

    def _reset_pool(self, reset: Callable[[], bool]) -> bool:
        """vLLM refuses a reset, and with it a sleep, while any block is pinned."""
        self.pins.surrender()
        if not reset():
            return False
        self._epochs.pool_emptied()
        self._follow_naming()
        return True

    def _identify(self, request: Request) -> bool:
        """Start tracking a request whose adapter has been read. False while it is being read."""
        if (read := self._awaiting_adapter.get(request.request_id)) is None:
            return True
        if not read.done():
            return False
        del self._awaiting_adapter[request.request_id]
        if (error := read.exception()) is not None:
            self._leave_uncached(error)
            return True
        adapters, name, fingerprint = self._view.engine.adapters, request.lora_request.lora_name, read.result()[1]
        if adapters.get(name) != fingerprint:
            with contextlib.suppress(kvmesh.InvalidRequest):  # only routing needs the name
                self._view.update_engine(adapters={**adapters, name: fingerprint})
        self._track(request, read.result())
        return True

    def _track(self, request: Request, adapter: Adapter | None) -> None:
        try:
            sequence = Sequence(request, self._paging.chunk_tokens, adapter)
            self._hand_offs.begin(sequence)
            sequence.hash_to(request.num_tokens)
        except (Uncacheable, kvmesh.InvalidRequest) as error:
            self._leave_uncached(error)
            return
        self._sequences[request.request_id] = sequence
        if request.request_id not in self._hand_offs.incoming and self._worth_asking(sequence):
            sequence.look_up(self._view)

    def _leave_uncached(self, reason: BaseException) -> None:
        self.counts["uncached_requests"] += 1
        explain("a request", reason)

    def _worth_asking(self, sequence: Sequence) -> bool:
        request, paging = sequence.request, self._paging
        most = min(request.num_tokens // paging.chunk_tokens * paging.chunk_tokens, request.num_tokens - 1)
        gain = most // paging.block_tokens * paging.block_tokens - sequence.local_tokens
        return gain > 0 and not (sequence.load_failed or request.skip_reading_prefix_cache)

    def _loaded(self, sequence: Sequence) -> None:
        request = sequence.request
        pulled = request.request_id in self._hand_offs.incoming
        valid_tokens = request.num_computed_tokens  # vLLM has already cut this back to what arrived
        if valid_tokens < sequence.loading_tokens:
            self.counts["failed_loads"] += 1
            sequence.saved_tokens = 0
            # The same hit would fail again, forever. After a lost ticket, the cache may still have whole chunks.
            sequence.load_failed = not pulled
        elif pulled:
            self.counts["pulled_hand_offs"] += 1
        self.counts["loaded_tokens"] += max(valid_tokens - sequence.local_tokens, 0)
        self._end_load(sequence)

    def _end_load(self, sequence: Sequence) -> None:
        sequence.loading_tokens = 0
        sequence.release()
        self._hand_offs.end_incoming(sequence.request.request_id, self._view)

    def _follow_naming(self) -> None:
        """Nothing that was looked up or planned under one identity of the weights is used under the next."""
        if self._naming is self._epochs.naming:
            return
        self._naming = self._epochs.naming
        self.pins.cancel_unsent()
        for sequence in self._sequences.values():
            sequence.release()
            sequence.saved_tokens = 0
        previous, self._view = self._view, self._open(self._naming, self._view.engine)
        previous.close()

    def _open(self, naming: Naming, engine: kvmesh.Engine) -> kvmesh.CacheView:
        return self.client.open(
            **naming.arguments(self._paging.block_tokens, self._paging.chunk_tokens),
            world=self._shards,
            groups=[group.with_layers() for group in self._paging.groups],
            engine=engine,
        )
