"""Tells the node which blocks each request has, from which it knows the engine's load."""

from collections.abc import Sequence

from vllm.v1.core.sched.output import SchedulerOutput

import kvmesh

# Code that runs once a step finds the processor's caches cold, so steps that only decode are read several at a time.
_BATCH_STEPS = 16


class Allocations:
    def __init__(self) -> None:
        self._reported_tokens: dict[str, int] = {}
        self._unread: list[SchedulerOutput] = []

    def report(self, output: SchedulerOutput, view: kvmesh.CacheView) -> None:
        self._unread.append(output)
        changed = output.scheduled_new_reqs or output.preempted_req_ids or output.scheduled_cached_reqs.resumed_req_ids
        if changed or len(self._unread) == _BATCH_STEPS:
            self._read(view)

    def finish(self, request_id: str, view: kvmesh.CacheView) -> None:
        self._read(view)
        self._freed(request_id, view)

    def _read(self, view: kvmesh.CacheView) -> None:
        for output in self._unread:
            for request_id in output.preempted_req_ids or ():
                self._freed(request_id, view)
            scheduled, running = output.num_scheduled_tokens, output.scheduled_cached_reqs
            for new in output.scheduled_new_reqs:
                self._allocated(new.req_id, new.block_ids, new.num_computed_tokens + scheduled[new.req_id], view)
            for row, block_ids in enumerate(running.new_block_ids):
                if block_ids is not None:
                    request_id = running.req_ids[row]
                    tokens = running.num_computed_tokens[row] + scheduled[request_id]
                    self._allocated(request_id, block_ids, tokens, view)
        self._unread.clear()

    def _allocated(self, request_id: str, block_ids: Sequence[list[int]], tokens: int, view: kvmesh.CacheView) -> None:
        """A decoding request is reported once a block, with the tokens since its last."""
        new_tokens = max(tokens - self._reported_tokens.get(request_id, 0), 0)
        self._reported_tokens[request_id] = tokens
        view.report_allocation(request_id, [block for group in block_ids for block in group if block], new_tokens)

    def _freed(self, request_id: str, view: kvmesh.CacheView) -> None:
        if self._reported_tokens.pop(request_id, None) is not None:
            view.report_finished(request_id)
