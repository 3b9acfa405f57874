"""What a tier asks of an eviction policy, and the plainest answer."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from kvmesh_node.core.chunk import Chunk
from kvmesh_node.core.queue import Queue


class Policy(Protocol):
    def looked_up(self, keys: Sequence[bytes]) -> None: ...

    def storing(self, keys: Sequence[bytes]) -> None: ...

    def add(self, chunk: Chunk) -> None:
        """The chunk has become cached. Sets `chunk.queue`."""

    def discard(self, chunk: Chunk) -> None:
        """The chunk is no longer cached."""

    def restore(self, chunk: Chunk) -> None:
        """The chunk has lost its last hold, lease or child."""

    def victim(self) -> Chunk | None:
        """The chunk to evict next, among those with no hold, lease or child."""


class Lru:
    """Least recently used first, and a prompt's tail before its head."""

    def __init__(self, cached: Mapping[bytes, Chunk]) -> None:
        self._cached = cached
        self._queue = Queue()

    def looked_up(self, keys: Sequence[bytes]) -> None:
        self._queue.use(filter(None, map(self._cached.get, keys)))

    storing = looked_up

    def add(self, chunk: Chunk) -> None:
        chunk.queue = self._queue
        self._queue.chunks[chunk] = None

    def discard(self, chunk: Chunk) -> None:
        self._queue.discard(chunk)

    def restore(self, chunk: Chunk) -> None:
        self._queue.restore(chunk)

    def victim(self) -> Chunk | None:
        return self._queue.victim()
