"""A worker's side of the connector: it starts the copies that the scheduler asks for, and says when they end."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

import kvmesh
from kvmesh.vllm.adapters import LoadedAdapters
from kvmesh.vllm.hooks import calling_worker
from kvmesh.vllm.memory import tensors_of
from kvmesh.vllm.messages import Introduction, Load, Naming, Report, Save, Step
from kvmesh.vllm.namespace import layout_of, variant_of
from kvmesh.vllm.paging import Paging
from kvmesh.vllm.settings import Settings
from kvmesh.vllm.uncached import Uncacheable, explain, logger
from kvmesh.vllm.weights import LiveWeights

_NOTHING_MOVED: Future[int] = Future()
_NOTHING_MOVED.set_result(0)


class WorkerSide:
    def __init__(
        self, config: VllmConfig, settings: Settings, kv_config: KVCacheConfig, kv_caches: dict[str, torch.Tensor]
    ) -> None:
        self._settings = settings
        self._paging = Paging(config, kv_config, settings.chunk_tokens)
        owned = {group: tensors_of(group, kv_config, kv_caches) for group in self._paging.groups}
        self._groups = [group.with_layers(list(tensors)) for group, tensors in owned.items()]
        self._tensors = {name: tensor for tensors in owned.values() for name, tensor in tensors.items()}
        self._variant, self._layout = variant_of(config), layout_of(config, kv_config, self._tensors)

        worker, replicas = calling_worker(), kv_config.kv_tp_replicas
        # Ranks count through each pipeline stage in turn. Of neighbours that hold the same bytes, the first saves.
        self._rank = worker.rank % config.parallel_config.world_size
        self._shard = (self._rank // replicas, config.parallel_config.world_size // replicas)
        self._saves_shard = self._rank % replicas == 0
        self._weights = LiveWeights(worker)
        self._adapters = LoadedAdapters(worker)

        self._background = ThreadPoolExecutor(1, "kvmesh-weights")
        self._naming: Naming | None = None
        self._outdated_epoch: str | None = None
        self._cache: kvmesh.Cache | None = None
        self._asleep = False
        self._unstarted: dict[int, Save] = {}
        self._saves: dict[int, Future[Any]] = {}
        self._loads: list[tuple[Load, Future[Any]]] = []
        self._fingerprints: dict[str, Future[str | None]] = {}
        self._invalid_blocks: set[int] = set()
        self._node_address = ""
        self._report = Report()
        self.client = kvmesh.connect(settings.socket, required=False)

    def introduce(self) -> Introduction:
        return Introduction(self._rank, self._shard[1], self._weights.fingerprint(), self._variant, self._layout)

    def begin(self, step: Step) -> None:
        """Loads start before the forward pass, so that they run beside it."""
        updated = self._weights.follow(step)
        if step.naming is not None:
            self._cancel_unstarted()
            self._naming = step.naming
            self._register()
        if self._naming is None:
            return
        if step.fingerprint:
            self._fingerprints[self._naming.epoch] = self._background.submit(self._fingerprint)
        elif updated:  # the scheduler has planned this step, and maybe the next, for the old weights
            self._outdated_epoch = self._naming.epoch
            self._report.outdated.append(self._naming.epoch)
        self._loads += [(load, self._start(self._load, load)) for load in step.loads]
        self._unstarted |= step.saves

    def start_saves(self) -> None:
        """Call once the step's KV is computed or, on a GPU, queued."""
        for save_id, save in list(self._unstarted.items()):
            if not (save.ticket and self._paging.has_window and self._saving_before(save_id)):
                self._saves[save_id] = self._start(self._save, save) if self._saves_shard else _NOTHING_MOVED
                del self._unstarted[save_id]

    def finish_saves(self) -> None:
        self._cancel_unstarted()
        wait(self._saves.values())

    def finished_loads(self) -> KVConnectorTransferResults:
        """Each load is reported once, by every rank, when nothing can write its blocks any more."""
        results = KVConnectorTransferResults()
        loads, self._loads = self._loads, []
        for load, future in loads:
            if not future.done():
                self._loads.append((load, future))
                continue
            results.finished_recving.add(load.request_id)
            valid_tokens = max(0 if future.exception() else future.result(), load.start)
            if valid_tokens >= load.end:
                continue
            if self._paging.plain:
                (run,) = load.runs.values()
                self._invalid_blocks.update(run.blocks[valid_tokens // self._paging.block_tokens - run.first :])
            else:
                results.failed_recving.add(load.request_id)
        return results

    def take_invalid_blocks(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def take_report(self) -> Report | None:
        report = self._report
        report.saved += [save_id for save_id, future in self._saves.items() if future.done()]
        for save_id in report.saved:
            del self._saves[save_id]
        for epoch in [epoch for epoch, future in self._fingerprints.items() if future.done()]:
            report.fingerprints.append((epoch, self._rank, self._fingerprints.pop(epoch).result()))
        if self._saves_shard and self._node_address != (address := self.client.node_address):
            self._node_address = report.nodes[self._rank] = address
        if not report:
            return None
        self._report = Report()
        return report

    def sleep(self) -> None:
        """Returns when nothing reads or writes the KV or the weights, whose memory is about to be unmapped."""
        self._asleep = True
        self._register()
        self._background.submit(lambda: None).result()

    def wake(self) -> None:
        if self._asleep:
            self._asleep = False
            self._register()

    def close(self) -> None:
        self._background.shutdown(cancel_futures=True)
        self.client.close()

    def _saving_before(self, save_id: int) -> bool:
        """A hand-off counts on an earlier save for the chunk in which a window starts, since part of it is gone."""
        return any(earlier < save_id and not future.done() for earlier, future in self._saves.items())

    def _cancel_unstarted(self) -> None:
        self._saves |= dict.fromkeys(self._unstarted, _NOTHING_MOVED)
        self._unstarted.clear()

    def _register(self) -> None:
        previous, self._cache = self._cache, None
        if self._naming is not None and not self._asleep:
            try:
                self._cache = self._cache_for(self._naming)
            except kvmesh.InvalidRequest as error:
                explain("this engine", error)
        if previous is not None:
            self._background.submit(previous.close)  # it waits for its transfers

    def _cache_for(self, naming: Naming) -> kvmesh.Cache:
        return self.client.register(
            self._tensors,
            **naming.arguments(self._paging.block_tokens, self._paging.chunk_tokens),
            shard=self._shard,
            groups=self._groups,
            token_axis=None,  # a tensor's shape need not say how a kernel packs a block
            engine=self._settings.engine_id,
        )

    def _fingerprint(self) -> str | None:
        try:
            return self._weights.fingerprint()
        except Uncacheable as reason:
            logger.warning("kvmesh: this engine shares no KV for now: %s", reason)
            return None

    def _start(self, transfer: Callable[[kvmesh.Cache, Any], Future[Any]], job: Load | Save) -> Future[Any]:
        current = self._naming is not None and self._naming.epoch != self._outdated_epoch
        if self._cache is None or not current or not self._adapters.agree_with(job.adapter):
            return _NOTHING_MOVED
        try:
            return transfer(self._cache, job)
        except kvmesh.InvalidRequest as error:  # tickets and destinations are the user's text
            explain("a request", error)
            return _NOTHING_MOVED

    def _load(self, cache: kvmesh.Cache, load: Load) -> Future[int]:
        if isinstance(load.source, kvmesh.Hit):
            return cache.retrieve(load.source, _tables(load), skip_tokens=load.start, limit_tokens=load.end)
        ticket, prefix = load.source
        # Other ranks and other samples may pull the same shard. The scheduler ends the hand-off.
        return cache.pull(ticket, prefix, _tables(load), skip_tokens=load.start, keep=True)

    def _save(self, cache: kvmesh.Cache, save: Save) -> Future[Any]:
        if save.ticket:
            ttl_s = self._settings.hand_off_ttl
            return cache.publish(
                save.prefix, _tables(save), ticket=save.ticket, ttl=ttl_s, destination=save.destination
            )
        return cache.store(save.prefix, _tables(save), skip_tokens=save.start, destination=save.destination)


def _tables(job: Load | Save) -> dict[str, list[int | None]]:
    return {group: run.table() for group, run in job.runs.items()}
