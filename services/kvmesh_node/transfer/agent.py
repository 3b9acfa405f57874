"""One NIXL agent, and the thread that makes every call to it. No other file knows NIXL.

The documented `nixl_agent()` spins a core while idle, so this builds the agent from NIXL's bindings.
"""

import asyncio
import importlib
import secrets
import socket
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from kvmesh_api.errors import Unavailable
from kvmesh_node.transfer.limits import STALL_S
from kvmesh_node.transfer.pacing import unpace_all
from kvmesh_node.transfer.pieces import Extents

T = TypeVar("T")

MAX_REMOTES = 512
_POLL_S = 0.001
_used_ports: deque[int] = deque(maxlen=4096)


@dataclass
class _Write:
    requests: deque[int]
    done: Future[None]


@dataclass
class _Queue:
    """The writes in flight to one remote agent. They end in order."""

    writes: deque[_Write] = field(default_factory=deque)
    progress_at: float = field(default_factory=time.monotonic)


class Agent:
    """Calls run in the order made, so a write can use any segment that was registered before it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "kvmesh-ucx")
        self._nixl: Any = None
        self._agent: Any = None
        self._remotes: OrderedDict[str, bytes] = OrderedDict()
        self._queues: dict[str, _Queue] = {}
        self._failed_requests: list[int] = []
        self._polling = False
        self._destroyed = False

    def build(self) -> "asyncio.Future[None]":
        return self._call(self._build)

    def register(self, address: int, length: int) -> "asyncio.Future[bytes]":
        """Let peers write to a segment. Returns the metadata that they need, for this and all earlier ones."""
        return self._call(self._register, address, length)

    async def meet(self, metadata: bytes) -> str:
        """Connect to the agent that `metadata` describes, and return its name."""
        return await self._call(self._meet, metadata)

    async def write(self, remote: str, pieces: list[tuple[Extents, Extents]]) -> None:
        """Returns when the bytes have landed. After an error they may still land, until `destroy`."""
        await asyncio.wrap_future(await self._call(self._post, remote, pieces))

    async def destroy(self) -> None:
        """Once this returns, UCX neither reads nor writes the segments."""
        destroyed = self._call(self._destroy)
        self._destroyed = True
        await destroyed
        self._thread.shutdown(wait=False)

    def _call(self, function: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
        if self._destroyed:
            raise Unavailable("the UCX agent was replaced")

        def translated() -> T:
            try:
                return function(*arguments)
            except Exception as error:  # NIXL's errors share no base class
                raise Unavailable(f"UCX failed: {error}") from None

        return asyncio.wrap_future(self._thread.submit(translated))

    def _build(self) -> None:
        self._nixl = importlib.import_module("nixl_cu12._bindings")
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True
        config.useListenThread = False
        config.pthrDelay = 100_000
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_RW
        # Peers remember agents by name, so a name is never used twice.
        self._agent = self._nixl.nixlAgent(secrets.token_hex(16), config)
        for tries_left in reversed(range(3)):  # another process may take the port first
            try:
                self._agent.createBackend("UCX", {"engine_config": f"TCP_PORT_RANGE={_fresh_port()}"})
                unpace_all()  # the connections that it accepts take after its listener
                return
            except self._nixl.nixlBackendError:
                if not tries_left:
                    raise

    def _register(self, address: int, length: int) -> bytes:
        segment = self._nixl.nixlRegDList(self._nixl.DRAM_SEG, [(address, length, 0, "")])
        self._agent.registerMem(segment)
        return bytes(self._agent.getLocalMD())

    def _meet(self, metadata: bytes) -> str:
        name = next((name for name in reversed(self._remotes) if self._remotes[name] == metadata), None)
        if name is None:
            name = self._agent.loadRemoteMD(metadata).decode()
            self._remotes[name] = metadata
            unpace_all()
        self._remotes.move_to_end(name)
        if len(self._remotes) > MAX_REMOTES and (oldest := next(iter(self._remotes))) not in self._queues:
            del self._remotes[oldest]
            self._agent.invalidateRemoteMD(oldest)
        return name

    def _post(self, remote: str, pieces: list[tuple[Extents, Extents]]) -> Future[None]:
        write = _Write(deque(), Future())
        write.done.set_running_or_notify_cancel()
        try:
            for source, target in pieces:
                request = self._agent.createXferReq(
                    self._nixl.NIXL_WRITE, self._list(source), self._list(target), remote
                )
                write.requests.append(request)
                self._agent.postXferReq(request)
        except Exception:
            self._failed_requests += write.requests
            raise
        self._queues.setdefault(remote, _Queue()).writes.append(write)
        if not self._polling:
            self._polling = True
            self._thread.submit(self._poll)
        return write.done

    def _list(self, extents: Extents) -> Any:
        rows = np.zeros((len(extents), 3), np.uint64)
        rows[:, :2] = extents
        return self._nixl.nixlXferDList(self._nixl.DRAM_SEG, rows)

    def _poll(self) -> None:
        """NIXL has no way to wait. Each round queues the next, so that other calls get their turn."""
        for remote in list(self._queues):
            try:
                self._advance(remote)
            except Exception as error:
                self._fail(remote, f"UCX failed: {error}")
        self._polling = bool(self._queues)
        if self._polling:
            time.sleep(_POLL_S)
            self._thread.submit(self._poll)

    def _advance(self, remote: str) -> None:
        queue = self._queues[remote]
        while queue.writes and self._agent.getXferStatus(queue.writes[0].requests[0]) == self._nixl.NIXL_SUCCESS:
            self._agent.releaseXferReq(queue.writes[0].requests.popleft())
            queue.progress_at = time.monotonic()
            if not queue.writes[0].requests:
                queue.writes.popleft().done.set_result(None)
        if not queue.writes:
            del self._queues[remote]
        elif time.monotonic() - queue.progress_at > STALL_S:
            self._fail(remote, f"a UCX write made no progress for {STALL_S:g} s")

    def _fail(self, remote: str, reason: str) -> None:
        for write in self._queues.pop(remote).writes:
            self._failed_requests += write.requests
            write.done.set_exception(Unavailable(reason))

    def _destroy(self) -> None:
        for remote in list(self._queues):
            self._fail(remote, "the UCX agent was replaced")
        try:
            for request in self._failed_requests:
                self._agent.releaseXferReq(request)
        finally:
            self._agent = None  # the last reference


def _fresh_port() -> int:
    """An agent accepts writes that were meant for an earlier one on its port, so each gets another."""
    while True:
        with socket.socket() as probe:
            probe.bind(("", 0))  # it never listens
            port: int = probe.getsockname()[1]
        if port not in _used_ports:
            _used_ports.append(port)
            return port
