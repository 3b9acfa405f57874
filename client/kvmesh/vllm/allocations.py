"""Tells the node which blocks each request has, from which it knows the engine's load."""

from collections.abc import Sequence

from vllm.v1.core.sched.output import SchedulerOutput

import kvmesh


class Allocations:
    def __init__(self) -> None:
        self._reported_tokens: dict[str, int] = {}

    def report(self, output: SchedulerOutput, view: kvmesh.CacheView) -> None:
        """A decoding request is reported once a block, with the tokens since its last."""

        def allocated(request_id: str, block_ids: Sequence[list[int]], computed_tokens: int) -> None:
            tokens = computed_tokens + output.num_scheduled_tokens[request_id]
            new_tokens = max(tokens - self._reported_tokens.get(request_id, 0), 0)
            self._reported_tokens[request_id] = tokens
            view.report_allocation(request_id, [block for group in block_ids for block in group if block], new_tokens)

        for request_id in output.preempted_req_ids or ():
            self.finish(request_id, view)
        for new in output.scheduled_new_reqs:
            allocated(new.req_id, new.block_ids, new.num_computed_tokens)
        running = output.scheduled_cached_reqs
        for position, block_ids in enumerate(running.new_block_ids):
            if block_ids is not None:
                allocated(running.req_ids[position], block_ids, running.num_computed_tokens[position])

    def finish(self, request_id: str, view: kvmesh.CacheView) -> None:
        if self._reported_tokens.pop(request_id, None) is not None:
            view.report_finished(request_id)
