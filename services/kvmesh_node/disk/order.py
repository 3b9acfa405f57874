"""Which chunk leaves the disk next."""

from collections import OrderedDict


class EvictionOrder:
    """Least recently used first, but never a chunk that another one still needs. O(1) amortised."""

    def __init__(self) -> None:
        self._queue: OrderedDict[bytes, None] = OrderedDict()
        self._children: dict[bytes, int] = {}
        # Chunks whose turn came while they had children. Each goes right after its last child.
        self._overdue: set[bytes] = set()

    def add(self, key: bytes) -> None:
        self._queue[key] = None

    def discard(self, key: bytes) -> None:
        self._queue.pop(key, None)
        self._overdue.discard(key)

    def touch(self, key: bytes) -> None:
        if key in self._overdue:
            self._overdue.remove(key)
            self._queue[key] = None
        else:
            self._queue.move_to_end(key)

    def need(self, parent: bytes | None) -> None:
        """Keep a chunk, which may be yet to come, for the sake of a child."""
        if parent:
            self._children[parent] = self._children.get(parent, 0) + 1

    def stop_needing(self, parent: bytes | None) -> None:
        if not parent:
            return
        self._children[parent] -= 1
        if not self._children[parent]:
            del self._children[parent]
            if parent in self._overdue:
                self.touch(parent)
                self._queue.move_to_end(parent, last=False)

    def is_needed(self, key: bytes) -> bool:
        return key in self._children

    def victim(self) -> bytes | None:
        while self._queue:
            key = next(iter(self._queue))
            if key not in self._children:
                return key
            del self._queue[key]
            self._overdue.add(key)
        return None
