"""Decides, step by step, which computed blocks the workers save."""

from collections import Counter
from collections.abc import Iterable, Mapping

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput

import kvmesh
from kvmesh.vllm.hand_off import HandOff, HandOffs
from kvmesh.vllm.messages import Run, Runs, Save
from kvmesh.vllm.paging import Paging, runs_of
from kvmesh.vllm.pins import Pins
from kvmesh.vllm.sequence import Sequence

# Going through every request at every step would be most of the connector's cost while the engine decodes.
_LAG_TOKENS = 16


class Saver:
    def __init__(
        self, paging: Paging, blocks: KVCacheManager, pins: Pins, hand_offs: HandOffs, counts: Counter[str]
    ) -> None:
        self._paging = paging
        self._blocks = blocks
        self._pins = pins
        self._hand_offs = hand_offs
        self._counts = counts
        self._blocks_per_chunk = sum(paging.chunk_tokens // group.block_tokens for group in paging.attention)
        windows = [group.window_tokens for group in paging.groups if group.window_tokens]
        # A short window would recycle a chunk's first block meanwhile.
        self._lag_tokens = _LAG_TOKENS if all(w >= paging.chunk_tokens + 2 * _LAG_TOKENS for w in windows) else 0
        self._unseen_tokens = 0

    def plan(self, output: SchedulerOutput, sequences: Mapping[str, Sequence], view: kvmesh.CacheView) -> None:
        """The workers start these saves when the step has computed their tokens."""
        chunk_tokens, outgoing = self._paging.chunk_tokens, self._hand_offs.outgoing
        for request_id, offers in output.kv_connector_block_state.boundary_state_offloads.items():
            if sequence := sequences.get(request_id):
                hand_off = outgoing.get(request_id)
                self._save_states(sequence, offers, hand_off.destination if hand_off else "")
        self._unseen_tokens += max(output.num_scheduled_tokens.values(), default=0)
        if self._unseen_tokens < self._lag_tokens and not outgoing:
            return
        self._unseen_tokens = 0
        for request_id, scheduled_tokens in output.num_scheduled_tokens.items():
            if sequence := sequences.get(request_id):
                computed_tokens = sequence.request.num_computed_tokens + scheduled_tokens
                if request_id in outgoing:
                    self._hand_over(sequence, outgoing[request_id], computed_tokens, view)
                elif computed_tokens - sequence.saved_tokens >= chunk_tokens:
                    self.save(sequence, computed_tokens)

    def save(self, sequence: Sequence, computed_tokens: int, destination: str = "", *, last: bool = False) -> None:
        """Save the new whole chunks. Those that cannot be pinned now wait for a later step, if there is one."""
        chunk_tokens, start = self._paging.chunk_tokens, sequence.saved_tokens
        # Drafts, and the placeholders of asynchronous scheduling, are computed before they are known to be tokens.
        wanted = (min(computed_tokens, sequence.request.num_tokens) - start) // chunk_tokens
        if wanted <= 0 or not self._paging.attention:
            return
        chunks = min(wanted, self._pins.room_for(self._blocks_per_chunk))
        if chunks:
            end = sequence.saved_tokens = start + chunks * chunk_tokens
            runs = runs_of(self._paging.attention, self._blocks.get_blocks(sequence.request.request_id), start, end)
            self._pins.add(Save(sequence.hash_to(end).head(end), runs, start, sequence.adapter, destination))
        if last and chunks < wanted:
            self._counts["dropped_stores"] += 1

    def _save_states(self, sequence: Sequence, offers: Iterable[tuple[int, int, int]], destination: str) -> None:
        """Save the recurrent states that vLLM offers. A state's place in the block table says nothing of its age."""
        chunk_tokens = self._paging.chunk_tokens
        groups = {group.index: group for group in self._paging.groups}
        states: dict[int, Runs] = {}
        for index, block, end in offers:
            if index in groups and end % chunk_tokens == 0:
                before = end // groups[index].block_tokens - 1
                states.setdefault(end, {})[groups[index].name] = Run(before, [block])
        for end, runs in states.items():
            if self._pins.room_for(len(runs)):
                prefix = sequence.hash_to(end).head(end)
                self._pins.add(Save(prefix, runs, end - chunk_tokens, sequence.adapter, destination))
            else:
                self._counts["dropped_stores"] += 1

    def _hand_over(self, sequence: Sequence, hand_off: HandOff, computed_tokens: int, view: kvmesh.CacheView) -> None:
        """Chunks leave as they are computed. The step that ends the prefill publishes the rest, whatever is pinned."""
        prefix = hand_off.prefix
        if computed_tokens < prefix.tokens:
            self.save(sequence, computed_tokens, hand_off.destination)
            return
        # In a later step, a window's first blocks may be gone.
        in_time = sequence.request.num_computed_tokens <= prefix.tokens
        if in_time and not hand_off.ticket and self._hand_offs.issue_ticket(hand_off, view):
            runs = runs_of(self._paging.groups, self._blocks.get_blocks(sequence.request.request_id), 0, prefix.tokens)
            self._pins.add(Save(prefix, runs, 0, sequence.adapter, hand_off.destination, hand_off.ticket))
            sequence.saved_tokens = prefix.chunks * prefix.chunk_tokens
            self._counts["published_hand_offs"] += 1
        self.save(sequence, computed_tokens)
