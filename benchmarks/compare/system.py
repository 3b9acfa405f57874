"""What a driver gives the measurements. It runs in its system's own environment."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from signal import SIGINT
from subprocess import DEVNULL, Popen, TimeoutExpired
from typing import Any, Protocol

from benchmarks.workload import Geometry

MEMORY_BYTES = 4 << 30
# For each of a pair.
PEER_MEMORY_BYTES = 2 << 30


class Memory(Protocol):
    def wipe(self) -> None: ...

    def verify(self) -> None: ...


class Engine(Protocol):
    """Does what an engine's connector would. Each call ends when its work has."""

    def store(self, tokens: list[int]) -> None: ...

    def lookup(self, tokens: list[int]) -> tuple[int, Any]:
        """The tokens that were found, and a handle for the next two calls."""

    def retrieve(self, hit: Any) -> None: ...

    def release(self, hit: Any) -> None: ...

    def look_up_many(self, tokens: list[int], count: int) -> None:
        """Whole hits, each released again, as many at a time as the system allows."""


class Server(Protocol):
    pid: int
    start_s: float

    def engine(self, memory: Any) -> AbstractContextManager[Engine]: ...

    def clear_memory(self) -> None: ...

    def chunks_on_disk(self) -> int: ...


class System(Protocol):
    transports: Sequence[str]

    def memory(self, geometry: Geometry) -> Memory: ...

    def server(self, disk: Path | None = None) -> AbstractContextManager[Server]: ...

    def pair(self, transport: str) -> AbstractContextManager[tuple[Server, Server]]:
        """A holder, and a server that loads from it."""


def until(condition: Callable[[], object], what: str, timeout_s: float = 120) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.01)


@contextmanager
def running(command: Sequence[object], ready: Callable[[], bool]) -> Iterator[int]:
    """A peer's server, until the block ends. Gives its pid."""
    with Popen(list(map(str, command)), stdin=DEVNULL) as child:
        try:
            until(lambda: child.poll() is not None or ready(), f"{command[0]} to start")
            if child.returncode is not None:
                raise RuntimeError(f"{command[0]} exited with {child.returncode}")
            yield child.pid
        finally:
            child.send_signal(SIGINT)
            try:
                child.wait(15)
            except TimeoutExpired:
                child.kill()
