"""Keeps vLLM from reusing a block while a worker saves it, be its request preempted, finished or past its window."""

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvmesh.vllm.messages import Save, Step

_PROMPT_S = 0.5


@dataclass(slots=True)
class _Pinned:
    blocks: list[KVCacheBlock]
    workers_left: int
    since: float


class Pins:
    def __init__(self, pool: BlockPool, workers: int) -> None:
        self._pool = pool
        self._workers = workers
        self._ids = itertools.count()
        self._pinned: dict[int, _Pinned] = {}
        self._unsent: dict[int, Save] = {}
        self._pinned_blocks = 0
        self._fence = False

    def __len__(self) -> int:
        return len(self._pinned)

    def room_for(self, blocks_each: int) -> int:
        """How many more runs of blocks may be pinned. A slow node leaves the engine half its pool."""
        room = (self._pool.num_gpu_blocks // 2 - self._pinned_blocks) // blocks_each
        return int(max(room, 0 if self._pinned else 1))

    @property
    def end_soon(self) -> bool:
        """Whether waiting for blocks is better than preempting a request. With a frozen node it is not."""
        oldest = next(iter(self._pinned.values()), None)
        return oldest is not None and time.monotonic() - oldest.since < _PROMPT_S

    def add(self, save: Save) -> None:
        blocks = [self._pool.blocks[block] for run in save.runs.values() for block in run.blocks if block]
        self._pool.touch(blocks)
        self._pinned_blocks += len(blocks)
        save_id = next(self._ids)
        self._pinned[save_id] = _Pinned(blocks, self._workers, time.monotonic())
        self._unsent[save_id] = save

    def instruct(self, step: Step) -> None:
        step.saves, self._unsent = self._unsent, {}
        step.fence, self._fence = self._fence, False

    def acknowledge(self, save_ids: Iterable[int]) -> None:
        for save_id in save_ids:
            if pinned := self._pinned.get(save_id):
                pinned.workers_left -= 1
                if not pinned.workers_left:
                    self._unpin(save_id)

    def cancel_unsent(self) -> None:
        while self._unsent:
            self._unpin(self._unsent.popitem()[0])

    def surrender(self) -> None:
        """Give every block back now. The workers finish reading them before their next step."""
        self.cancel_unsent()
        self._fence |= bool(self._pinned)
        for save_id in list(self._pinned):
            self._unpin(save_id)

    def _unpin(self, save_id: int) -> None:
        blocks = self._pinned.pop(save_id).blocks
        self._pinned_blocks -= len(blocks)
        self._pool.free_blocks(reversed(blocks))  # as vLLM frees them: a prefix's end is evicted first
