"""The space that one fetch has reserved, and who may write to it."""

import contextlib
import secrets
import socket
import threading

from kvmesh_api.errors import Unavailable
from kvmesh_node.checksums import checksum, hasher
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.transfer.frames import TOKEN_BYTES, receive_into
from kvmesh_ops.arena import Arena

_STEP_BYTES = 2 << 20
"""Small enough to be hashed while still in the CPU's cache, and large enough that the GIL rarely changes hands."""


class Landing:
    """Each chunk is claimed once, by a TCP frame or by its verification. So no frame changes verified bytes."""

    def __init__(self, arena: Arena, chunks: list[Chunk]) -> None:
        self.token = secrets.token_bytes(TOKEN_BYTES)
        self.chunks = chunks
        self._arena = arena
        self._checksums: list[int | None] = [None] * len(chunks)
        self._claimed = bytearray(len(chunks))
        self._writers: set[socket.socket] = set()
        self._lock = threading.Condition()

    def receive(self, connection: socket.socket, first: int, count: int) -> None:
        """Read a frame's chunks from a connection, on its thread."""
        with self._lock:
            if not self._claim(first, count):
                raise ConnectionError(f"a frame has {count} chunks from position {first}, which are not awaited")
            self._writers.add(connection)
        try:
            for index in range(first, first + count):
                self._checksums[index] = self._receive_chunk(connection, self.chunks[index])
        finally:
            with self._lock:
                self._writers.remove(connection)
                self._lock.notify_all()

    def received(self, first: int, count: int) -> list[int]:
        """The checksums of chunks that came by TCP."""
        checksums = [one for one in self._checksums[first : first + count] if one is not None]
        if len(checksums) != count:
            raise Unavailable("the peer announced chunks that it has not sent")
        return checksums

    def written(self, first: int, count: int) -> list[int]:
        """The checksums of chunks that came by UCX. Blocking."""
        with self._lock:
            if not self._claim(first, count):
                raise Unavailable("the peer announced chunks that are not awaited")
        return [checksum(chunk.key, self._arena.views(chunk.extents)) for chunk in self.chunks[first : first + count]]

    def close(self) -> bool:
        """Refuse further frames, and break off those under way. Returns whether their threads have left already."""
        with self._lock:
            self._claimed = bytearray(b"\1" * len(self.chunks))
            for connection in self._writers:
                hang_up(connection)
            return not self._writers

    def wait_closed(self) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not self._writers)

    def _claim(self, first: int, count: int) -> bool:
        if not 0 < count <= len(self.chunks) - first or any(self._claimed[first : first + count]):
            return False
        self._claimed[first : first + count] = b"\1" * count
        return True

    def _receive_chunk(self, connection: socket.socket, chunk: Chunk) -> int:
        digest = hasher(chunk.key)
        for view in self._arena.views(chunk.extents):
            for start in range(0, len(view), _STEP_BYTES):
                step = view[start : start + _STEP_BYTES]
                receive_into(connection, step)
                digest.update(step)
        return digest.intdigest()


def hang_up(connection: socket.socket) -> None:
    """End the wait of another thread that is reading a connection."""
    with contextlib.suppress(OSError):
        # Not SSLSocket's own shutdown, which would switch that thread to reading in the clear.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
