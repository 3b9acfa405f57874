"""The namespaces that a node has seen, kept so that a prefetch works before any engine attaches."""

from kvmesh_api.keys import namespace_digest
from kvmesh_api.v1.model_pb2 import Namespace
from kvmesh_node.disk.format import pack_layouts

MAX_LAYOUTS_BYTES = 1 << 20


class Layouts:
    """Past its cap, it forgets the namespace that was registered longest ago."""

    def __init__(self, cap_bytes: int) -> None:
        self._cap_bytes = min(cap_bytes, MAX_LAYOUTS_BYTES)
        self._messages: dict[bytes, bytes] = {}
        self._size_bytes = 0

    def remember(self, namespace: Namespace) -> bool:
        """Return whether this was news."""
        digest = namespace_digest(namespace.model, namespace.rank, namespace.group)
        before = self._messages.pop(digest, b"")
        message = self._messages[digest] = namespace.SerializeToString()
        self._size_bytes += len(message) - len(before)
        while self._size_bytes > self._cap_bytes:
            self._size_bytes -= len(self._messages.pop(next(iter(self._messages))))
        return message != before

    def namespaces(self) -> list[Namespace]:
        return [Namespace.FromString(message) for message in self._messages.values()]

    def pack(self) -> bytes:
        return pack_layouts(self._messages.values())
