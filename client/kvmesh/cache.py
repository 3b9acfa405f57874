"""One shard's registered tensors: store, retrieve, and hand off."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeAlias, TypeVar, Unpack

from kvmesh import tickets
from kvmesh.hit import Hit
from kvmesh.link.attachment import Attachment
from kvmesh.link.keeper import Keeper
from kvmesh.link.threads import Outcome, on_our_thread
from kvmesh.pages.checksums import checksum_slots
from kvmesh.pages.groups import PagedGroup
from kvmesh.pages.tables import BlockIds, Table, load_table, store_table
from kvmesh.spec import Engine, seconds, shortened, whole
from kvmesh.transfer import Transfer
from kvmesh.view import CacheView, Naming
from kvmesh_api.addresses import split_address
from kvmesh_api.errors import Error, InvalidRequest, code_of
from kvmesh_api.hashes import Prefix, Tokens
from kvmesh_api.keys import needs_whole_prefix
from kvmesh_api.limits import MAX_TOKENS
from kvmesh_api.slots import format_slots
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_api.v1.model_pb2 import Model, Namespace

GroupedIds: TypeAlias = BlockIds | Mapping[str, BlockIds]
_Tables: TypeAlias = Sequence[Table | None]
_Result = TypeVar("_Result")

_MAX_SLOTS_LENGTH = 1 << 16
_MAX_TRANSFERS = 4096


class Cache(CacheView):
    """Made by `Client.register`."""

    def __init__(self, keeper: Keeper, spec: Model, engine: Engine, rank: int, groups: list[PagedGroup]) -> None:
        super().__init__(keeper, spec, engine)
        self._rank, self._groups = rank, groups
        self._device = next(group.planes.device for group in groups if group.names)
        self._hybrid = not all(map(needs_whole_prefix, spec.groups))
        self._unfinished: set[Future[Any]] = set()

    def store(
        self,
        tokens: Tokens | Prefix | None = None,
        block_ids: GroupedIds = (),
        *,
        skip_tokens: int = 0,
        destination: str = "",
        **naming: Unpack[Naming],
    ) -> Future[int]:
        """Resolves to the leading tokens that this shard now has cached. Nothing reads the blocks after that."""
        prefix = self.hash(tokens, **naming)
        tables = self._tables(store_table, block_ids, prefix.chunks * self.chunk_tokens, skip_tokens)
        call = pb.Call(store=pb.Store(chunks=self._chunks(prefix, tables), destination=_checked(destination)))

        def result(transfer: Transfer) -> int:
            cached = transfer.cached_chunks or 0
            self._keeper.count(dropped_stores=transfer.first_missing is not None and cached <= transfer.first_missing)
            return cached * self.chunk_tokens

        return self._start(call, tables, result, worthwhile=bool(prefix.chunks))

    def retrieve(
        self, hit: Hit, block_ids: GroupedIds, *, skip_tokens: int = 0, limit_tokens: int | None = None
    ) -> Future[int]:
        """Resolves to the leading tokens now valid, skipped ones included. Nothing writes the blocks after that."""
        if not isinstance(hit, Hit):
            raise InvalidRequest(f"retrieve takes the Hit of a lookup, not {type(hit).__name__}")
        tokens = hit.tokens if limit_tokens is None else min(hit.tokens, self._aligned("limit_tokens", limit_tokens))
        if self._hybrid and tokens and tokens not in hit.lengths:
            raise InvalidRequest(f"a hybrid model can load only one of hit.lengths, not {tokens} tokens")
        prefix = self.hash(hit.prefix).head(tokens + self.chunk_tokens - 1)
        tables = self._tables(load_table, block_ids, tokens, self._aligned("skip_tokens", skip_tokens))
        retrieve = pb.Retrieve(chunks=self._chunks(prefix, tables), holders=hit.holders)
        return self._load(retrieve, tables, tokens, skip_tokens)

    def publish(
        self,
        tokens: Tokens | Prefix | None = None,
        block_ids: GroupedIds = (),
        *,
        ticket: str | None = None,
        ttl: float = 60.0,
        skip_tokens: int = 0,
        destination: str = "",
        **naming: Unpack[Naming],
    ) -> Future[str | None]:
        """Keep all of a prompt's KV for a decode engine. Resolves to the ticket, or to None if that failed."""
        prefix = self.hash(tokens, **naming)
        if not (prefix.tokens and seconds("ttl", ttl)):
            raise InvalidRequest("a hand-off needs tokens, and a ttl above 0")
        ticket = self.ticket(prefix) if ticket is None else ticket
        # The partial chunk is this ticket's alone, so no earlier store can have covered it.
        whole_tokens = min(whole("skip_tokens", skip_tokens, 0, MAX_TOKENS), prefix.chunks * self.chunk_tokens)
        tables = self._tables(store_table, block_ids, prefix.tokens, whole_tokens)
        chunks = self._chunks(prefix, tables, tickets.redeem(ticket, prefix))
        chunks.hand_off.ttl_seconds = ttl
        call = pb.Call(store=pb.Store(chunks=chunks, destination=_checked(destination)))

        def result(transfer: Transfer) -> str | None:
            self._keeper.count(dropped_stores=not transfer.cached_chunks)
            return ticket if transfer.cached_chunks else None

        return self._start(call, tables, result)

    def pull(
        self,
        ticket: str,
        tokens: Tokens | Prefix | None = None,
        block_ids: GroupedIds = (),
        *,
        skip_tokens: int = 0,
        layers: range | None = None,
        keep: bool = False,
        **naming: Unpack[Naming],
    ) -> Future[int]:
        """Load what was published. Resolves to the leading tokens now valid: all, unless the ticket was lost."""
        prefix, count = self.hash(tokens, **naming), sum(len(group.names) for group in self._groups)
        if layers is not None and not (isinstance(layers, range) and 0 <= layers.start < layers.stop <= count):
            raise InvalidRequest(f"layers is {layers!r}; give a range within range(0, {count})")
        if layers is not None and layers.step != 1:
            raise InvalidRequest(f"layers is {layers!r}; give a range without a step")
        tables = self._tables(load_table, block_ids, prefix.tokens, self._aligned("skip_tokens", skip_tokens))
        chunks = self._chunks(prefix, tables, tickets.redeem(ticket, prefix))
        chunks.hand_off.keep = keep or layers not in (None, range(count))
        return self._load(pb.Retrieve(chunks=chunks), tables, prefix.tokens, skip_tokens, layers)

    def close(self) -> None:
        """Wait for this cache's transfers, and unregister."""
        self._closed = True
        if not (self._keeper.disowned or on_our_thread()):
            wait(self._unfinished.copy())
        super().close()
        self._groups = []  # So that the engine's memory can be freed.

    def heed(self, attachment: Attachment, notice: pb.Notice) -> None:
        super().heed(attachment, notice)
        if notice.ready_bytes:
            attachment.mappings[0].prepare(notice.ready_bytes[0], self._device)

    def answer(self, attachment: Attachment, question: pb.Question) -> None:
        try:
            answer = pb.Answer(question=question.id, checksum=checksum_slots(self._groups, question.checksum))
        except Error as error:
            answer = pb.Answer(question=question.id, failure=pb.Failure(code=code_of(error), message=str(error)))
        attachment.send(pb.Call(answer=answer))

    def _registration(self) -> pb.Register:
        register = super()._registration()
        register.device = self._device
        for number, group in enumerate(self._groups):
            # A pipeline stage may have none of a group's layers. Its chunks then only mark their place.
            size = max(1, group.planes.block_bytes * group.blocks_in_a_chunk(self.chunk_tokens))
            tensors = shortened(group.signature)
            register.namespaces.append(
                Namespace(model=self.spec, rank=self._rank, group=number, chunk_bytes=size, tensors=tensors)
            )
            register.layers.extend(group.describe())
        return register

    def _tables(
        self,
        make: Callable[[PagedGroup, BlockIds, int, int, int], Table],
        block_ids: GroupedIds,
        tokens: int,
        skip: int,
    ) -> _Tables:
        names = [group.spec.name for group in self._groups]
        if not isinstance(block_ids, Mapping) and len(names) == 1:
            block_ids = {names[0]: block_ids}
        if not isinstance(block_ids, Mapping) or not block_ids or block_ids.keys() - names:
            raise InvalidRequest(f"block_ids must be a dict of lists by layer group, and the groups are {names}")
        skip = whole("skip_tokens", skip, 0, MAX_TOKENS)
        return [
            make(group, block_ids[name], self.chunk_tokens, tokens, skip) if name in block_ids else None
            for name, group in zip(names, self._groups, strict=True)
        ]

    def _chunks(self, prefix: Prefix, tables: _Tables, redeemed: tuple[bytes, pb.HandOff] | None = None) -> pb.Chunks:
        hashes, hand_off = redeemed or (prefix.hashes, None)
        wanted = [b"" if table is None else table.wanted.tobytes() for table in tables]
        chunks = pb.Chunks(cache=self.id, hashes=hashes, tenant=prefix.tenant, wanted=wanted, hand_off=hand_off)
        if (attachment := self._keeper.attachment) and attachment.notice.record_slots:
            pairs = zip(tables, self.spec.groups, strict=True)
            slots = (format_slots(table.slots(group.block_tokens)) for table, group in pairs if table is not None)
            chunks.slots = "; ".join(slots)[:_MAX_SLOTS_LENGTH]
        return chunks

    def _load(
        self, retrieve: pb.Retrieve, tables: _Tables, tokens: int, skip_tokens: int, layers: range | None = None
    ) -> Future[int]:
        def result(transfer: Transfer) -> int:
            if (missing := transfer.first_missing) is None:
                return max(tokens, skip_tokens)
            self._keeper.count(failed_retrieves=1)
            return skip_tokens if self._hybrid else max(missing * self.chunk_tokens, skip_tokens)

        wanted = any(table is not None and table.wanted.any() for table in tables)
        worthwhile = wanted or retrieve.chunks.HasField("hand_off")
        return self._start(pb.Call(retrieve=retrieve), tables, result, layers, worthwhile)

    def _start(
        self,
        call: pb.Call,
        tables: _Tables,
        result: Callable[[Transfer], _Result],
        layers: range | None = None,
        worthwhile: bool = True,
    ) -> Future[_Result]:
        future: Future[_Result] = Outcome(self._keeper.callbacks)

        def on_end(transfer: Transfer) -> None:
            future.set_result(result(transfer))
            self._unfinished.discard(future)

        transfer = Transfer(self._keeper, self._groups, tables, call, on_end, layers)
        self._unfinished.add(future)  # First, so that a close on another thread either waits for it or stops it.
        attachment = None if self._closed else self._keeper.attachment
        if attachment and worthwhile and len(self._unfinished) <= _MAX_TRANSFERS:
            transfer.start(attachment)
        else:
            on_end(transfer)
        return future

    def _aligned(self, what: str, tokens: int) -> int:
        for group in self.spec.groups:
            if whole(what, tokens, 0, MAX_TOKENS) % group.block_tokens:
                raise InvalidRequest(
                    f"{what} is {tokens}; it must be a multiple of block_tokens ({group.block_tokens})"
                )
        return tokens


def _checked(destination: str) -> str:
    if not isinstance(destination, str):
        raise InvalidRequest(f"destination must be a node's HOST:PORT, not {type(destination).__name__}")
    if destination:
        split_address(destination)
    return destination
