"""Sharing one copy among a few threads."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

# More threads than this gain little memory bandwidth, and take cores from the engine.
_MAX_THREADS = 8


class Crew:
    def __init__(self) -> None:
        self.threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        self._pool = ThreadPoolExecutor(max(self.threads - 1, 1), "kvmesh-copy")

    def run(self, tasks: Sequence[Callable[[], None]], threads: int) -> None:
        """The caller works too, and never waits for a thread that is busy elsewhere. No task outlasts this call."""
        pending = deque(tasks)
        others = []
        with suppress(RuntimeError):  # no thread starts once the interpreter is exiting
            for _ in range(threads - 1):
                others.append(self._pool.submit(_drain, pending))
        try:
            _drain(pending)
        finally:
            pending.clear()
            started = [other for other in others if not other.cancel()]
            wait(started)
        for other in started:
            other.result()


def _drain(pending: deque[Callable[[], None]]) -> None:
    while True:
        try:
            task = pending.popleft()
        except IndexError:
            return
        task()
