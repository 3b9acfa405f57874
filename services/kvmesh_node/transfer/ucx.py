"""A node's UCX agents: the current one, and those on their way out.

UCX cannot cancel a write, and a frozen peer's write lands whenever it wakes. Only destroying the agent stops
it. So a failed transfer retires its agent: new transfers get a fresh one at once, and the old one is
destroyed when the healthy transfers that use it have ended.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from kvmesh_api.errors import Unavailable
from kvmesh_node.transfer import metrics
from kvmesh_node.transfer.agent import Agent
from kvmesh_node.transfer.fabric import configure_ucx
from kvmesh_node.transfer.limits import STALL_S
from kvmesh_node.waiting import Signal
from kvmesh_serving.tasks import Tasks

log = logging.getLogger(__name__)

_SHORTEST_LIFE_S = 1.0
"""Failures that come together share one rebuild."""
_READY_WAIT_S = 1.5
"""How long a transfer waits for an agent that is being built, before it goes by TCP."""


class Generation:
    """An agent, from being built to being destroyed."""

    def __init__(self, segments: list[tuple[int, int]]) -> None:
        self.agent = Agent()
        self.built = self.agent.build()
        self.metadata: asyncio.Future[bytes] | None = None
        self.retired = asyncio.Event()
        self.destroyed = asyncio.Event()
        self.unused = asyncio.Event()
        self.unused.set()
        self._users = 0
        for address, length in segments:
            self.register(address, length)

    def register(self, address: int, length: int) -> None:
        self.metadata = self.agent.register(address, length)
        self.metadata.add_done_callback(_log_failure)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        self.unused.clear()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self.unused.set()

    async def retire(self) -> None:
        """Returns once no write through this agent can read or write the arena."""
        self.retired.set()
        await self.destroyed.wait()


class Ucx:
    def __init__(self, devices: list[str]) -> None:
        self._devices = devices
        self._segments: list[tuple[int, int]] = []
        self._segment_added = Signal()
        self._current: Generation | None = None
        self._lives = Tasks()

    @property
    def available(self) -> bool:
        return self._current is not None

    def start(self) -> "asyncio.Future[None] | None":
        """Build the first agent in the background, if there is a device for it. The result says whether that worked."""
        if not self._devices:
            return None
        configure_ucx(self._devices)
        return self._renew().built

    def add_segment(self, address: int, length: int) -> None:
        self._segments.append((address, length))
        if self._current:
            self._current.register(address, length)
        self._segment_added.notify()

    async def ready(self) -> tuple[Generation, bytes] | None:
        """The current agent and its metadata, if it has registered every segment or soon does."""
        deadline = time.monotonic() + _READY_WAIT_S
        if self._current and not self._segments:  # The node has only just started.
            await self._segment_added.wait(deadline)
        generation = self._current
        if generation is None or (metadata := generation.metadata) is None:
            return None
        if not metadata.done():
            await asyncio.wait([metadata], timeout=deadline - time.monotonic())
        if not metadata.done() or metadata.exception() or generation is not self._current:
            return None
        return generation, metadata.result()

    async def close(self) -> None:
        self._current = None
        await self._lives.cancel()

    def _renew(self) -> Generation:
        self._current = Generation(self._segments)
        self._lives.spawn(self._live(self._current))
        return self._current

    async def _live(self, generation: Generation) -> None:
        try:
            await asyncio.shield(generation.built)
            await asyncio.sleep(_SHORTEST_LIFE_S)
            await generation.retired.wait()
            self._renew()
            metrics.UCX_REBUILDS.inc()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(generation.unused.wait(), STALL_S)
        except Unavailable as error:
            log.warning("Using TCP, since UCX does not start on %r: %s", ",".join(self._devices), error)
            self._current = None
        finally:
            await generation.agent.destroy()
            generation.destroyed.set()


def _log_failure(registration: "asyncio.Future[bytes]") -> None:
    if error := registration.exception():
        log.warning("A segment could not be registered with UCX: %s", error)
