"""What the scheduler remembers of one request: its hashes, its lookup, and how far it has been saved."""

import time
from concurrent.futures import Future

from vllm.v1.request import Request

import kvmesh
from kvmesh.vllm.messages import Adapter
from kvmesh.vllm.uncached import Uncacheable


class Sequence:
    def __init__(self, request: Request, chunk_tokens: int, adapter: Adapter | None) -> None:
        if request.prompt_embeds is not None:
            raise Uncacheable("its prompt is given as embeddings, which a key cannot describe")
        if request.resumable:
            raise Uncacheable("its input is streamed, so its tokens may be taken back")
        self.request = request
        self.adapter = adapter
        self.saved_tokens = 0
        self.local_tokens = 0
        """What vLLM already had when it last asked."""
        self.loading_tokens = 0
        """Where the load in flight ends."""
        self.load_failed = False
        self._lookup: Future[kvmesh.Hit] | None = None
        self._leased_at = 0.0
        self._chain = kvmesh.HashChain(
            chunk_tokens,
            salt=request.cache_salt or "",
            adapter=adapter[1] if adapter else "",
            media=[kvmesh.Media(item.mm_position.offset, item.identifier) for item in request.mm_features],
        )

    def hash_to(self, tokens: int) -> kvmesh.Prefix:
        """At least the first `tokens`; exactly those if no more were asked for before."""
        if tokens > self._chain.tokens:
            self._chain.extend(self.request.all_token_ids[self._chain.tokens : tokens])
        return self._chain.prefix()

    def look_up(self, view: kvmesh.CacheView) -> kvmesh.Hit | None:
        """The hit, or None until the node has answered. A request that waits for blocks asks at every step."""
        now = time.monotonic()
        age_s = now - self._leased_at
        if self._lookup is None or age_s > 0.9 * kvmesh.LEASE_S:
            self.release()
            # A preempted request returns with the tokens that it has generated.
            self._lookup, self._leased_at = view.lookup_async(self.hash_to(self.request.num_tokens)), now
        elif age_s > kvmesh.LEASE_S / 4 and (hit := self.hit) is not None:
            hit.renew()
            self._leased_at = now
        return self.hit

    @property
    def hit(self) -> kvmesh.Hit | None:
        return self._lookup.result() if self._lookup is not None and self._lookup.done() else None

    def release(self) -> None:
        if self._lookup is not None:
            self._lookup.add_done_callback(lambda lookup: lookup.result().release())
            self._lookup = None
