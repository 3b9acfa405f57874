"""One session with one node. It is never repaired: once it breaks, every call on it is a miss."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeAlias

from kvmesh.link.companion import Companion
from kvmesh.link.wire import Wire
from kvmesh_api.limits import PROTOCOL, TRANSFER_DEADLINE_S
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_ops.mapping import Mapping

log = logging.getLogger("kvmesh")

OnReply: TypeAlias = Callable[[pb.Reply | None], None]
"""Called exactly once, from any thread: with None if no reply came in time."""

PATIENCE_S = TRANSFER_DEADLINE_S - 0.3
"""A node that has owed a reply for this long, and sent none, is taken for frozen."""

_FAREWELL_S = 0.5
_MAX_UNANSWERED = 8192
_MAX_UNSENT = 1 << 16


class Attachment:
    """`on_news` is given what the node sends unasked, and `on_break` is called once the session has ended."""

    def __init__(
        self,
        path: Path,
        timeout_s: float,
        on_news: Callable[["Attachment", pb.Reply], None],
        on_break: Callable[[], None],
    ) -> None:
        self.notice = pb.Notice()
        self.broken = False
        self._companion = Companion(path, timeout_s)
        self.hello, self.mappings = self._companion.hello, self._companion.mappings
        self._on_news, self._on_break = on_news, on_break
        self._ids = itertools.count(1)
        self._unanswered: dict[int, tuple[float, float, OnReply]] = {}  # When it was sent, and when it expires.
        self._owed_since: float | None = None
        self._copies = 0
        self._copy_ended = threading.Condition()
        self._wire = Wire(self._companion.session)
        self._receiver = threading.Thread(target=self._receive, name="kvmesh-replies", daemon=True)
        with ExitStack() as undo:
            undo.callback(self._companion.close)
            undo.callback(self._wire.close)
            self.send(pb.Call(ping=pb.Ping(protocol=PROTOCOL, token=self.hello.token)))
            self._receiver.start()
            undo.pop_all()

    def new_id(self) -> int:
        return next(self._ids)

    def call(self, call: pb.Call, timeout_s: float, on_reply: OnReply) -> None:
        """Never blocks. The call gets an id if it has none."""
        if len(self._unanswered) >= _MAX_UNANSWERED:
            on_reply(None)
            return
        call.id, now = call.id or self.new_id(), time.monotonic()
        self._unanswered[call.id] = now, now + timeout_s, on_reply
        self.send(call)
        if self.broken:
            self._answer(call.id, None)

    def send(self, call: pb.Call) -> None:
        if not self.broken:
            self._wire.send(call)

    def release(self, name: int) -> None:
        """End the lease or transfer that a call began."""
        self.send(pb.Call(release=pb.Release(call=name)))

    def expire(self) -> None:
        """End the calls that are overdue, and the session if the node seems frozen."""
        now = time.monotonic()
        overdue = {number: sent_at for number, (sent_at, due, _) in self._unanswered.copy().items() if due <= now}
        if overdue:
            self._owed_since = min(self._owed_since or now, *overdue.values())
            # A call that we give up may never be answered, so a node that is alive needs something else to answer.
            self.send(pb.Call(id=self.new_id(), ping=pb.Ping()))
        for number in overdue:
            self._answer(number, None)
        owed_since = self._owed_since
        if (owed_since and now - owed_since >= PATIENCE_S) or len(self._wire.unsent) > _MAX_UNSENT:
            self.break_off()

    @contextmanager
    def arenas(self) -> Iterator[list[Mapping]]:
        """The mappings, which stay valid and ours until the block ends. Raises OSError once the session is broken."""
        with self._copy_ended:
            if self.broken:
                raise ConnectionError("the node is gone")
            self._copies += 1
        try:
            yield self.mappings
        finally:
            with self._copy_ended:
                self._copies -= 1
                self._copy_ended.notify_all()

    def break_off(self) -> None:
        """Start no more calls or copies, and end the calls that are waiting."""
        with self._copy_ended:
            if self.broken:
                return
            self.broken = True
        self._wire.hang_up()
        for number in self._unanswered.copy():
            self._answer(number, None)
        self._on_break()

    def close(self) -> None:
        """Wait for the copies that have started, and only then let the node use their bytes again."""
        heard = threading.Event()  # What was sent last, such as the drop of a ticket, should still arrive.
        self.call(pb.Call(ping=pb.Ping()), _FAREWELL_S, lambda _: heard.set())
        heard.wait(_FAREWELL_S)
        self.break_off()
        with self._copy_ended:
            self._copy_ended.wait_for(lambda: not self._copies)
        self._companion.close()
        self._receiver.join()
        self._wire.close()

    def disown(self) -> None:
        self.broken = True
        self._companion.disown()
        self._wire.disown()

    def _receive(self) -> None:
        try:
            for reply in self._wire.replies():
                self._owed_since = None
                if reply.id:
                    self._answer(reply.id, reply)
                elif reply.HasField("failure"):
                    log.warning("node %r ended the session: %s", self.hello.node, reply.failure.message)
                else:
                    self._on_news(self, reply)
        finally:
            self.break_off()

    def _answer(self, number: int, reply: pb.Reply | None) -> None:
        if waiting := self._unanswered.pop(number, None):
            waiting[2](reply)
