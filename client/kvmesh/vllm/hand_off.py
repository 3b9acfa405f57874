"""A request's part in a prefill/decode hand-off, as its `kv_transfer_params` ask.

All of the prompt but its last token is handed over. The decoder must compute that one, to sample from it.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import Request

import kvmesh
from kvmesh.vllm.paging import Paging
from kvmesh.vllm.sequence import Sequence


@dataclass(slots=True)
class HandOff:
    prefix: kvmesh.Prefix
    ticket: str = ""
    destination: str = ""


class HandOffs:
    def __init__(self, paging: Paging, client: kvmesh.Client, hash_block_tokens: int) -> None:
        self._paging = paging
        self._client = client
        self._hash_block_tokens = hash_block_tokens
        self.nodes: dict[int, str] = {}
        """The address of each rank's node, where a decoder will look for its shard."""
        self.outgoing: dict[str, HandOff] = {}
        self.incoming: dict[str, HandOff] = {}
        self._pullers: Counter[str] = Counter()  # parallel samples share one ticket

    def begin(self, sequence: Sequence) -> None:
        """Call before anything else hashes the sequence."""
        request = sequence.request
        params, tokens = request.kv_transfer_params, request.num_prompt_tokens - 1
        if not (isinstance(params, dict) and tokens and self._paging.complete):
            return
        if params.get("do_remote_prefill") and (ticket := _text(params, "kvmesh_ticket")):
            self.incoming[request.request_id] = HandOff(sequence.hash_to(tokens), ticket)
            self._pullers[ticket] += 1
        elif params.get("do_remote_decode"):
            if self._paging.has_state:
                if request.skip_reading_prefix_cache:  # its answer has something for every token of the prompt
                    return
                self._stop_before_last_token(request)
            self.outgoing[request.request_id] = HandOff(sequence.hash_to(tokens), destination=_destination(params))

    def issue_ticket(self, hand_off: HandOff, view: kvmesh.CacheView) -> bool:
        """Not without a node, since the decoder would wait for what nobody can publish."""
        if self._client.attached:
            hand_off.ticket = view.ticket(hand_off.prefix, nodes=sorted(set(self.nodes.values()) - {""}))
        return bool(hand_off.ticket)

    def end_incoming(self, request_id: str, view: kvmesh.CacheView) -> None:
        if hand_off := self.incoming.pop(request_id, None):
            self._pullers[hand_off.ticket] -= 1
            if not self._pullers[hand_off.ticket]:
                del self._pullers[hand_off.ticket]
                _drop(hand_off.ticket, view)

    def end_outgoing(self, request_id: str, view: kvmesh.CacheView, *, answered: bool) -> dict[str, Any] | None:
        """The `kv_transfer_params` of the response, which are those to give the decoder."""
        hand_off = self.outgoing.pop(request_id, None)
        if hand_off is None or not hand_off.ticket:
            return None
        if not answered:
            _drop(hand_off.ticket, view)
            return None
        return {"do_remote_prefill": True, "kvmesh_ticket": hand_off.ticket}

    def _stop_before_last_token(self, request: Request) -> None:
        """A recurrent state cannot step back, so it must not see the token that the decoder computes."""
        request.prompt_token_ids = request.prompt_token_ids[:-1]
        request.num_prompt_tokens -= 1
        request.max_tokens = 1
        del request._all_token_ids[-1]
        del request.block_hashes[request.num_tokens // self._hash_block_tokens :]


def _text(params: dict[str, Any], name: str) -> str:
    return value if isinstance(value := params.get(name), str) else ""


def _destination(params: dict[str, Any]) -> str:
    """A bad one costs only the head start: the decoder still pulls by ticket."""
    try:
        kvmesh.split_address(destination := _text(params, "kvmesh_destination"))
    except kvmesh.InvalidRequest:
        return ""
    return destination


def _drop(ticket: str, view: kvmesh.CacheView) -> None:
    with contextlib.suppress(kvmesh.InvalidRequest):  # the ticket is the user's text
        view.drop(ticket)
