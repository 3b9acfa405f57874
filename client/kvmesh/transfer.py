"""One store or retrieve: ask for a grant, copy it, ask for the next. It has a thread only while it copies."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import numpy.typing as npt

from kvmesh.link.attachment import PATIENCE_S, Attachment
from kvmesh.link.keeper import Keeper
from kvmesh.link.threads import Workers
from kvmesh.pages.groups import PagedGroup
from kvmesh.pages.tables import Table
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_ops.copier import Mark

log = logging.getLogger("kvmesh")


class Transfer:
    """`on_end` is called exactly once, when nothing will touch the blocks again."""

    def __init__(
        self,
        keeper: Keeper,
        groups: Sequence[PagedGroup],
        tables: Sequence[Table | None],
        call: pb.Call,
        on_end: Callable[["Transfer"], None],
        layers: range | None = None,
    ) -> None:
        self.cached_chunks: int | None = None
        """A store's result. None if it failed."""
        self._keeper, self._groups, self._tables = keeper, groups, tables
        self._first_call, self._on_end, self._layers = call, on_end, layers
        self._storing = call.HasField("store")
        self._missing = [None if table is None else table.wanted.copy() for table in tables]

    @property
    def first_missing(self) -> int | None:
        """The first chunk that was wanted and not copied."""
        return min((int(mask.argmax()) for mask in self._missing if mask is not None and mask.any()), default=None)

    def start(self, attachment: Attachment) -> None:
        """Call this on the engine's thread, since the copies must follow the work on its current stream."""
        self._attachment, self._first_call.id = attachment, attachment.new_id()
        gpu = next((group for group in self._groups if group.planes.device != "cpu"), None)
        if not gpu:
            self._ask(self._first_call)
            return
        try:
            self._run(self._keeper.waits, partial(self._ask_after, gpu.copier.mark()))
        except Exception as error:
            self._fail(error)

    def _ask_after(self, mark: Mark) -> None:
        mark.wait()
        self._ask(self._first_call)

    def _ask(self, call: pb.Call) -> None:
        self._attachment.call(call, PATIENCE_S, self._on_reply)

    def _on_reply(self, reply: pb.Reply | None) -> None:
        if not reply or not reply.HasField("grant"):
            self._let_go()
        elif reply.grant.extents:
            self._run(self._keeper.stores if self._storing else self._keeper.loads, lambda: self._take(reply.grant))
        else:
            self.cached_chunks = reply.grant.cached_chunks
            self._on_end(self)

    def _take(self, grant: pb.Grant) -> None:
        self._copy(np.frombuffer(grant.extents, "<i8").reshape(-1, 5))
        name = self._first_call.id
        if grant.last:
            self._let_go()
        else:
            self._ask(pb.Call(commit=pb.Commit(call=name)) if self._storing else pb.Call(advance=pb.Advance(call=name)))

    def _copy(self, rows: npt.NDArray[np.int64]) -> None:
        with self._attachment.arenas() as mappings:
            for number, arena in sorted(set(zip(rows[:, 0].tolist(), rows[:, 1].tolist(), strict=True))):
                extents = rows[(rows[:, 0] == number) & (rows[:, 1] == arena), 2:]
                group, table, missing = self._groups[number], self._tables[number], self._missing[number]
                assert table is not None and missing is not None
                if group.names and self._storing:
                    group.copier.gather(mappings[arena], table.blocks, extents)
                elif group.names:
                    layers = None if self._layers is None else group.among(self._layers)
                    group.copier.scatter(mappings[arena], table.blocks, extents, layers)
                missing[extents[:, 0]] = False
        self._keeper.count(**{"stored_bytes" if self._storing else "retrieved_bytes": int(rows[:, 4].sum())})

    def _run(self, pool: Workers, step: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                step()
            except Exception as error:
                self._fail(error)

        if not pool.submit(guarded):
            self._let_go()

    def _fail(self, error: Exception) -> None:
        if not self._attachment.broken:
            log.warning("a copy failed, and counts as a miss: %r", error)
        self._let_go()

    def _let_go(self) -> None:
        self._attachment.release(self._first_call.id)
        self._on_end(self)
