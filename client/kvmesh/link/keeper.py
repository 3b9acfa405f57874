"""Keeps a client attached: one thread that enforces deadlines, and attaches again after a node is lost."""

import logging
import threading
import time
from collections import Counter
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kvmesh.link.attachment import Attachment
from kvmesh.link.threads import CALLBACKS, Workers, on_our_thread
from kvmesh_api.errors import Error, InvalidRequest, Unavailable
from kvmesh_api.v1 import cache_pb2 as pb

if TYPE_CHECKING:
    from kvmesh.view import CacheView

log = logging.getLogger("kvmesh")

TICK_S = 0.1
"""Deadlines are checked this often, so that no call has to set a timer."""

_GREETING_S = 1.0
_COUNTERS = (
    "lookups", "asked_tokens", "hit_tokens", "stored_bytes", "retrieved_bytes", "dropped_stores", "failed_retrieves"
)  # fmt: skip


class Keeper:
    """What a client's caches share: the attachment, threads to copy on, and counters."""

    def __init__(self, path: Path) -> None:
        self.failure: Error = _no_answer(path)
        self.disowned = False
        # Apart, so that a load never queues behind stores, nor a copy behind a wait for the engine's compute.
        self.loads = Workers(2, "kvmesh-load")
        self.stores = Workers(2, "kvmesh-store")
        self.waits = Workers(4, "kvmesh-wait")
        self.callbacks = Workers(1, CALLBACKS)
        self._path = path
        self._attachment: Attachment | None = None
        self._views: dict[int, CacheView] = {}
        self._counters = Counter(dict.fromkeys(_COUNTERS, 0))
        self._counters_lock = threading.Lock()
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._refusal = ""
        self._thread = threading.Thread(target=self._run, name="kvmesh-keeper", daemon=True)
        self._thread.start()

    @property
    def attachment(self) -> Attachment | None:
        attachment = self._attachment
        return None if not attachment or attachment.broken else attachment

    def check_open(self) -> None:
        if self._refusal:
            raise InvalidRequest(self._refusal)

    def wait_attached(self, timeout_s: float | None) -> bool:
        """It stops waiting for a node that it cannot work with."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.attachment or self._refusal or isinstance(self.failure, InvalidRequest), timeout_s
            )
        return self.attachment is not None

    def count(self, **amounts: int) -> None:
        with self._counters_lock:
            self._counters.update(amounts)

    def counters(self) -> dict[str, int]:
        with self._counters_lock:
            return dict(self._counters)

    def register(self, view: "CacheView", verdict: "Future[Error | None] | None" = None) -> bool:
        """Tell this node, and every later one, about a cache. False if there is no node to tell now."""
        with self._changed:
            self._views[view.id] = view
            if attachment := self.attachment:
                view.introduce(attachment, verdict)
            return attachment is not None

    def unregister(self, view: "CacheView") -> None:
        if self.disowned:
            return
        with self._changed:
            if self._views.pop(view.id, None) and (attachment := self.attachment):
                attachment.send(pb.Call(unregister=pb.Unregister(cache=view.id)))

    def close(self) -> None:
        if self.disowned:
            return
        self._refusal = "the client is closed; call kvmesh.connect() for a new one"
        self._wake.set()
        if not on_our_thread():
            self._thread.join()

    def disown(self) -> None:
        """In a forked child, where the threads are gone and any lock may be held."""
        self.disowned = True
        self._refusal = self._refusal or "the client belongs to the parent process; call kvmesh.connect() after a fork"
        if self._attachment:
            self._attachment.disown()

    def _run(self) -> None:
        while not self._refusal:
            self._wake.clear()
            if attachment := self.attachment:
                attachment.expire()
                for view in self._views.copy().values():
                    view.flush_allocations(attachment)
            else:
                self._attach()
            self._wake.wait(TICK_S)
        if self._attachment:
            self._attachment.close()
        for pool in self.waits, self.loads, self.stores:
            pool.close()
            pool.join()
        self.callbacks.close()  # Not joined, since a callback may be what is closing us.
        with self._changed:
            self._views.clear()
            self._changed.notify_all()

    def _attach(self) -> None:
        if lost := self._attachment:
            log.warning("lost the node at %r; running uncached until it is back", str(self._path))
            lost.close()
            self._attachment = None
            time.sleep(TICK_S)  # A node that keeps dropping us must not make this a busy loop.
        attachment = None
        try:
            attachment = Attachment(self._path, _GREETING_S, self._on_news, self._wake.set)
            self.failure = _no_answer(self._path)
        except Error as error:
            if type(error) is not type(self.failure):
                log.warning("running uncached: %s", error)
            self.failure = error
        except (OSError, RuntimeError) as error:  # The process is out of descriptors or threads, perhaps not for long.
            self.failure = Unavailable(f"cannot attach to the node at {str(self._path)!r}: {error}")
        with self._changed:
            if attachment:
                for view in self._views.values():
                    view.introduce(attachment)
            self._attachment = attachment
            self._changed.notify_all()

    def _on_news(self, attachment: Attachment, reply: pb.Reply) -> None:
        views = self._views.copy()
        if reply.HasField("notice"):
            attachment.notice = reply.notice
            for view in views.values():
                view.heed(attachment, reply.notice)
        elif reply.HasField("question") and reply.question.cache in views:
            self.waits.submit(partial(views[reply.question.cache].answer, attachment, reply.question))


def _no_answer(path: Path) -> Error:
    return Unavailable(f"no node answered at {str(path)!r} in time; start one with `kvmesh node`")
