"""One client: its calls, and everything that the node keeps on its behalf."""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from kvmesh_api.errors import Error, InvalidRequest, NotFound, Unavailable, code_of, from_code
from kvmesh_api.keys import check_model
from kvmesh_api.limits import LEASE_S, MAX_KEYS
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_api.v1.admin_pb2 import ChecksumRequest, ChecksumResponse
from kvmesh_api.v1.model_pb2 import Role
from kvmesh_node import metrics
from kvmesh_node.parts import Parts
from kvmesh_node.paths.lookups import Lookup, Shape
from kvmesh_node.sessions.engines import Registration, check_engine
from kvmesh_node.sessions.transfers import Retrieve, Store, end_hand_off
from kvmesh_node.waiting import by_deadline

log = logging.getLogger(__name__)

_MAX_CACHES = 256
_MAX_STORES = 256
_MAX_CALLS_AT_WORK = 2048
_MAX_LEASES = 8192
_MAX_LEASED_CHUNKS = MAX_KEYS
_ANSWER_S = 30.0


class Session:
    def __init__(self, parts: Parts, record_slots: Callable[[], bool]) -> None:
        self.outbox: deque[pb.Reply] = deque()
        self.has_mail = asyncio.Event()
        self._parts, self._record_slots = parts, record_slots
        self._caches: dict[int, Registration] = {}
        self._transfers: dict[int, Store | Retrieve] = {}
        self._leases: OrderedDict[int, int] = OrderedDict()  # The chunks of each hit that has not been released.
        self._leased_chunks = 0
        self._working: dict[int, asyncio.Task[None]] = {}
        self._questions: dict[int, asyncio.Future[pb.Answer]] = {}
        self._question_ids = itertools.count(1)

    @property
    def holds_any(self) -> bool:
        return bool(self._transfers)

    def handle(self, call: pb.Call) -> None:
        """Each `_on_` method answers its call, now or from a task."""
        try:
            if not (kind := call.WhichOneof("body")):
                raise InvalidRequest("the call is empty, or from a later release")
            getattr(self, f"_on_{kind}")(call.id, getattr(call, kind))
        except Error as error:
            self._fail(call.id, error)

    def notify(self, roles: Mapping[int, "Role.ValueType"] | None = None) -> None:
        tiers = self._parts.tiers
        ready = [tiers.host.ready_bytes, *(gpu.tier.ready_bytes for gpu in tiers.gpus)]
        self._send(pb.Reply(notice=pb.Notice(ready_bytes=ready, record_slots=self._record_slots(), roles=roles)))

    async def checksum(self, cache: int, request: ChecksumRequest) -> ChecksumResponse:
        """Ask the engine, since only it can read its blocks."""
        number = next(self._question_ids)
        answer = self._questions[number] = asyncio.Future[pb.Answer]()
        self._send(pb.Reply(question=pb.Question(id=number, cache=cache, checksum=request)))
        try:
            if not await by_deadline(answer, time.monotonic() + _ANSWER_S):
                raise Unavailable(f"the engine did not answer within {_ANSWER_S:.0f} s")
        finally:
            del self._questions[number]
        if answer.result().HasField("failure"):
            raise from_code(answer.result().failure.code, answer.result().failure.message)
        return answer.result().checksum

    def stop(self) -> None:
        """The client will make no more calls. It may still be copying, so what it was granted stays held."""
        for call in [*self._working, *self._leases]:
            self._on_release(0, pb.Release(call=call))
        for cache in list(self._caches):
            self._on_unregister(0, pb.Unregister(cache=cache))
        for answer in self._questions.values():
            if not answer.done():
                answer.set_exception(Unavailable("the engine went away before it answered"))

    def release_holds(self) -> None:
        """Call this only on proof that the client can touch the arenas no more."""
        while self._transfers:
            self._transfers.popitem()[1].close()

    def _on_ping(self, call: int, _: pb.Ping) -> None:
        self._reply(call)

    def _on_register(self, call: int, body: pb.Register) -> None:
        check_model(body.model)
        check_engine(body.engine)
        previous, engines = self._caches.get(body.cache), self._parts.engines
        if not previous and len(self._caches) >= _MAX_CACHES:
            raise InvalidRequest(f"a client may have {_MAX_CACHES} caches; close those that are not in use")
        expected = [(body.model, body.namespaces[0].rank, i) for i in range(len(body.model.groups)) if body.namespaces]
        if [(one.model, one.rank, one.group) for one in body.namespaces] != expected:
            raise InvalidRequest("the namespaces must be those of one shard of the model, in order")
        spaces = [self._parts.tiers.catalog.learn(namespace) for namespace in body.namespaces]
        new = Registration(self, body.cache, Shape(body.model), spaces, body.engine, list(body.layers), body.device)
        engines.add(new)
        self._caches[body.cache] = new
        if previous:
            engines.remove(previous)
            new.load = previous.load
            if previous.engine.role != new.engine.role:
                engines.switch_role(new.engine.id, new.engine.role)
        self._reply(call)

    def _on_unregister(self, call: int, body: pb.Unregister) -> None:
        if registration := self._caches.pop(body.cache, None):
            self._parts.engines.remove(registration)
        self._reply(call)

    def _on_lookup(self, call: int, body: pb.Lookup) -> None:
        self._check_new(call)
        lookups, lease = self._parts.lookups, (self, call)
        lookup = Lookup(self._parts.tiers, self._cache(body.cache).shape, body.hashes, body.tenant)

        async def with_peers() -> None:
            await lookups.add_peers(lookup, lease)
            self._answer_lookup(call, lookup)
            if not lookup.chunks:
                self._parts.finder.release(lease)

        if lookups.peers_could_help(lookup) and len(self._working) < _MAX_CALLS_AT_WORK // 2:
            self._work(call, with_peers)
        else:
            self._answer_lookup(call, lookup)

    def _on_renew(self, call: int, body: pb.Renew) -> None:
        if self._parts.tiers.leases.renew((self, body.call), LEASE_S):
            self._leases.move_to_end(body.call)
        self._reply(call)

    def _on_release(self, call: int, body: pb.Release) -> None:
        if task := self._working.pop(body.call, None):
            task.cancel()
        if transfer := self._transfers.pop(body.call, None):
            transfer.close()
        self._end_lease(body.call)
        self._reply(call)

    def _on_store(self, call: int, body: pb.Store) -> None:
        if sum(isinstance(transfer, Store) for transfer in self._transfers.values()) >= _MAX_STORES:
            metrics.DROPPED_STORES.inc()
            raise Unavailable("too many stores are under way")
        self._start(call, "store", body.chunks, lambda cache: Store(self._parts, cache, body))

    def _on_retrieve(self, call: int, body: pb.Retrieve) -> None:
        self._start(call, "retrieve", body.chunks, lambda cache: Retrieve(self._parts, cache, body))

    def _on_commit(self, call: int, body: pb.Commit) -> None:
        self._go_on(call, body.call, Store)

    def _on_advance(self, call: int, body: pb.Advance) -> None:
        self._go_on(call, body.call, Retrieve)

    def _on_drop(self, call: int, body: pb.Drop) -> None:
        end_hand_off(self._parts, body.hand_off, self._cache(body.cache).shape.digests)
        self._reply(call)

    def _on_report_allocations(self, call: int, body: pb.ReportAllocations) -> None:
        self._parts.engines.report(self._cache(body.cache), body.allocations)
        self._reply(call)

    def _on_answer(self, call: int, body: pb.Answer) -> None:
        if (answer := self._questions.get(body.question)) and not answer.done():
            answer.set_result(body)
        self._reply(call)

    def _answer_lookup(self, call: int, lookup: Lookup) -> None:
        """A client that does not release loses its oldest leases, and so cannot fill the table that all share."""
        self._reply(call, hit=self._parts.lookups.finish(lookup, (self, call)))
        if chunks := lookup.chunks * len(lookup.keys):
            self._leases[call] = chunks
            self._leased_chunks += chunks
        while len(self._leases) > _MAX_LEASES or self._leased_chunks > _MAX_LEASED_CHUNKS:
            self._end_lease(next(iter(self._leases)))

    def _end_lease(self, call: int) -> None:
        self._leased_chunks -= self._leases.pop(call, 0)
        self._parts.tiers.end_lease((self, call))
        self._parts.finder.release((self, call))

    def _start(self, call: int, kind: str, chunks: pb.Chunks, make: Callable[[Registration], Store | Retrieve]) -> None:
        self._check_new(call)
        keys = sum(transfer.keys for transfer in self._transfers.values())
        if len(self._transfers) >= _MAX_CALLS_AT_WORK or keys >= MAX_KEYS:
            raise Unavailable("too many transfers are under way")
        cache = self._cache(chunks.cache)
        transfer = self._transfers[call] = make(cache)
        if chunks.slots and self._record_slots():
            log.info("%s by engine %r, shard %d: slots %r", kind, cache.engine.id, cache.rank, chunks.slots)
        self._go_on(call, call, type(transfer))

    def _go_on(self, call: int, name: int, kind: type[Store | Retrieve]) -> None:
        transfer = self._transfers.get(name)
        if not isinstance(transfer, kind) or name in self._working:
            raise InvalidRequest(f"call {name} is not a {kind.__name__.lower()} that has been granted a batch")

        async def grant() -> None:
            batch = await transfer.next()
            if not batch.extents:
                self._transfers.pop(name).close()
            self._reply(call, grant=batch)

        self._work(name, grant)

    def _work(self, name: int, job: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await job()
            finally:
                if self._working.get(name) is asyncio.current_task():
                    del self._working[name]

        self._working[name] = self._parts.tasks.spawn(run())

    def _check_new(self, call: int) -> None:
        if not call or call in self._transfers or call in self._working or call in self._leases:
            raise InvalidRequest(f"the call needs an id of its own, and {call} is not one")

    def _cache(self, cache: int) -> Registration:
        if cache not in self._caches:
            raise NotFound(f"cache {cache} is not registered")
        return self._caches[cache]

    def _fail(self, call: int, error: Error) -> None:
        self._reply(call, failure=pb.Failure(code=code_of(error), message=str(error)))

    def _reply(self, call: int, **body: Any) -> None:
        if call:
            self._send(pb.Reply(id=call, **body))

    def _send(self, reply: pb.Reply) -> None:
        self.outbox.append(reply)
        self.has_mail.set()
