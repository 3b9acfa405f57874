"""The client's threads, and futures that keep the caller's code off them."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

log = logging.getLogger("kvmesh")

CALLBACKS = "kvmesh-callbacks"

_Result = TypeVar("_Result")


def on_our_thread() -> bool:
    """Whether transfers may depend on this thread. A finalizer can run on one, and must not wait for them."""
    name = threading.current_thread().name
    return name.startswith("kvmesh-") and name != CALLBACKS


class Workers:
    """Unlike a `ThreadPoolExecutor`, these go on serving the process's other threads once the main one has returned."""

    def __init__(self, count: int, name: str) -> None:
        self._count, self._name = count, name
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._lock = threading.RLock()

    def submit(self, job: Callable[[], object]) -> bool:
        """False if the job will not run."""
        with self._lock:
            if not self._closed and len(self._threads) < self._count:
                self._add_thread()
            if self._closed or not self._threads:
                return False
            self._jobs.put(job)
            return True

    def close(self) -> None:
        """The threads end once they have run the jobs that they have."""
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._jobs.put(None)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # The process is at its limit of threads, or exiting.
            self._count = max(1, len(self._threads))
        else:
            self._threads.append(thread)

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:
                log.exception("exception on thread %s", self._name)
            del job  # It may be all that keeps a closed cache's tensors alive.


class Outcome(Future[_Result]):
    """It cannot be cancelled, so its being done always means that the blocks are left alone.

    Its callbacks run on a thread of their own, so one that is slow, or waits for another call, holds up no reply,
    copy or deadline.
    """

    def __init__(self, callbacks: Workers) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._callbacks = callbacks

    def add_done_callback(self, fn: Callable[[Future[_Result]], object]) -> None:
        def hand_over(future: Future[_Result]) -> None:
            if not self._callbacks.submit(partial(fn, future)):
                fn(future)

        super().add_done_callback(fn if self.done() else hand_over)
