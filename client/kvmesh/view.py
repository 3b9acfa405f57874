"""A model's cache as a scheduler sees it: lookups, tickets and reports, and no tensors."""

import dataclasses
import itertools
import logging
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypedDict, Unpack

from kvmesh import tickets
from kvmesh.hit import Hit
from kvmesh.link.attachment import PATIENCE_S, Attachment
from kvmesh.link.keeper import TICK_S, Keeper
from kvmesh.link.threads import Outcome
from kvmesh.spec import Engine, role_name
from kvmesh_api.batches import take_batch
from kvmesh_api.errors import Error, InvalidRequest, from_code
from kvmesh_api.hashes import Media, Prefix, Tokens, adopt_hashes, hash_tokens, listed
from kvmesh_api.limits import LOOKUP_DEADLINE_S, MAX_NAME_BYTES, MAX_TOKENS, check_key_count
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_api.v1.model_pb2 import Model

log = logging.getLogger("kvmesh")

_LOOKUP_S = LOOKUP_DEADLINE_S - 2 * TICK_S
_MAX_ALLOCATIONS = 1 << 16
_MAX_REPORTED_BLOCKS = MAX_TOKENS // 2  # At five bytes each, they fit a message.
_cache_ids = itertools.count(1)


class Naming(TypedDict, total=False):
    """What names a prefix besides its tokens."""

    salt: str
    adapter: str
    media: Iterable[Media]
    hashes: Sequence[bytes | str] | None


class CacheView:
    """Made by `Client.open`. None of its calls but `lookup` waits for the node."""

    def __init__(self, keeper: Keeper, spec: Model, engine: Engine) -> None:
        self.id = next(_cache_ids)
        self.spec = spec
        self.chunk_tokens = spec.chunk_tokens
        self.engine = engine
        self._keeper = keeper
        self._closed = False
        self._allocations: deque[pb.Allocation] = deque(maxlen=_MAX_ALLOCATIONS)

    def hash(self, tokens: Tokens | Prefix | None = None, **naming: Unpack[Naming]) -> Prefix:
        """Hash once what several calls will name."""
        self._check_open()
        if unknown := naming.keys() - Naming.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        salt, adapter, media = naming.get("salt", ""), naming.get("adapter", ""), naming.get("media", ())
        if (hashes := naming.get("hashes")) is not None:
            if tokens is not None or media:
                raise InvalidRequest("hashes stand in place of tokens and media; give one or the other")
            prefix = adopt_hashes(hashes, self.chunk_tokens, salt=salt, adapter=adapter)
        elif not isinstance(tokens, Prefix):
            prefix = hash_tokens(tokens, self.chunk_tokens, salt=salt, adapter=adapter, media=media)
        elif salt or adapter or media or tokens.chunk_tokens != self.chunk_tokens:
            raise InvalidRequest(
                f"a Prefix has its salt, adapter and media already, and needs chunks of {self.chunk_tokens} tokens"
            )
        else:
            prefix = tokens
        check_key_count(prefix.chunks, self.spec.world * len(self.spec.groups))
        return prefix

    def lookup(self, tokens: Tokens | Prefix | None = None, **naming: Unpack[Naming]) -> Hit:
        return self.lookup_async(tokens, **naming).result()

    def lookup_async(self, tokens: Tokens | Prefix | None = None, **naming: Unpack[Naming]) -> Future[Hit]:
        prefix, attachment = self.hash(tokens, **naming), self._keeper.attachment
        future: Future[Hit] = Outcome(self._keeper.callbacks)

        def resolve(hit: Hit) -> None:
            self._keeper.count(lookups=1, asked_tokens=prefix.chunks * self.chunk_tokens, hit_tokens=hit.tokens)
            future.set_result(hit)

        if not attachment or not prefix.chunks:
            resolve(Hit(prefix, pb.Hit()))
            return future
        number = attachment.new_id()

        def on_reply(reply: pb.Reply | None) -> None:
            if not reply:
                attachment.release(number)
            resolve(Hit(prefix, reply.hit if reply else pb.Hit(), (attachment, number)))

        lookup = pb.Lookup(cache=self.id, hashes=prefix.hashes, tenant=prefix.tenant)
        attachment.call(pb.Call(id=number, lookup=lookup), _LOOKUP_S, on_reply)
        return future

    def ticket(
        self, tokens: Tokens | Prefix | None = None, *, nodes: Iterable[str] = (), **naming: Unpack[Naming]
    ) -> str:
        """A ticket under which ranks can publish this prompt, beside this node or beside `nodes`."""
        attachment = self._keeper.attachment
        own = [attachment.hello.address] if attachment else []
        return tickets.issue(self.hash(tokens, **naming), own + listed("nodes", nodes, str))

    def drop(self, ticket: str) -> None:
        """End a hand-off for all shards. Its whole chunks stay as ordinary cache."""
        self._check_open()
        read = tickets.read(ticket)
        if attachment := self._keeper.attachment:
            hand_off = pb.HandOff(ticket=read.id, sources=read.sources)
            attachment.send(pb.Call(drop=pb.Drop(cache=self.id, hand_off=hand_off)))

    def report_allocation(self, request_id: str, block_ids: Sequence[int], tokens: int) -> None:
        self._report(request_id, block_ids=block_ids, tokens=tokens)

    def report_finished(self, request_id: str) -> None:
        self._report(request_id, finished=True)

    def update_engine(self, **changes: Any) -> None:
        """Change the engine's `role`, `url`, `adapters` or `total_blocks`."""
        self._check_open()
        self.engine = dataclasses.replace(self.engine, **changes)
        self._keeper.register(self)

    def close(self) -> None:
        self._closed = True
        self._keeper.unregister(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The keeper calls the next four.

    def introduce(self, attachment: Attachment, verdict: "Future[Error | None] | None" = None) -> None:
        """A refusal goes to `verdict`, or to the log if nobody is waiting for it."""

        def on_reply(reply: pb.Reply | None) -> None:
            error = (
                from_code(reply.failure.code, reply.failure.message) if reply and reply.HasField("failure") else None
            )
            if verdict and verdict.set_running_or_notify_cancel():
                verdict.set_result(error)
            elif error:
                log.warning("model %r runs uncached: %s", self.spec.name, error)

        attachment.call(pb.Call(register=self._registration()), PATIENCE_S, on_reply)
        self.heed(attachment, pb.Notice(ready_bytes=attachment.notice.ready_bytes))

    def heed(self, attachment: Attachment, notice: pb.Notice) -> None:
        if self.id in notice.roles:
            self.engine = dataclasses.replace(self.engine, role=role_name(notice.roles[self.id]))

    def answer(self, attachment: Attachment, question: pb.Question) -> None:
        """A node asks only those that have tensors."""

    def flush_allocations(self, attachment: Attachment) -> None:
        while self._allocations:
            report = pb.ReportAllocations(cache=self.id, allocations=take_batch(self._allocations))
            attachment.send(pb.Call(report_allocations=report))

    def _report(self, request_id: str, **fields: Any) -> None:
        try:
            # Part of an id may be an end user's choice, so any text of any length will do.
            name = str.encode(request_id, errors="replace").decode()[-MAX_NAME_BYTES // 4 :]
            allocation = pb.Allocation(request=name, **fields)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"give a request's id as text, and whole numbers below 2**32: {error}") from None
        if len(allocation.block_ids) > _MAX_REPORTED_BLOCKS:
            raise InvalidRequest(f"a report may name {_MAX_REPORTED_BLOCKS} blocks, not {len(allocation.block_ids)}")
        self._allocations.append(allocation)

    def _registration(self) -> pb.Register:
        return pb.Register(cache=self.id, model=self.spec, engine=self.engine.message())

    def _check_open(self) -> None:
        self._keeper.check_open()
        if self._closed:
            raise InvalidRequest("the cache is closed; register or open it again")
