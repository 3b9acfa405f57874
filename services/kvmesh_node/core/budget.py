"""Caps on held bytes. Holds never expire, so these are all that stops a stuck party from taking a whole tier."""

from collections.abc import Hashable


class HoldBudget:
    def __init__(self, owner_bytes: int, total_bytes: int) -> None:
        self.owner_bytes = owner_bytes
        self.total_bytes = total_bytes
        self.held_bytes = 0
        self._bytes_by_owner: dict[Hashable, int] = {}

    def held_by(self, owner: Hashable) -> int:
        return self._bytes_by_owner.get(owner, 0)

    def take(self, owner: Hashable, size_bytes: int) -> bool:
        """Count one chunk, if it fits. A first chunk fits any cap, so that a chunk larger than a cap can still move."""
        held = self.held_by(owner)
        if held and held + size_bytes > self.owner_bytes:
            return False
        if self.held_bytes and self.held_bytes + size_bytes > self.total_bytes:
            return False
        self._bytes_by_owner[owner] = held + size_bytes
        self.held_bytes += size_bytes
        return True

    def give_back(self, owner: Hashable, size_bytes: int) -> None:
        left = self._bytes_by_owner.pop(owner, 0) - size_bytes
        assert left >= 0, f"{owner} gave back {-left} bytes more than it took"
        if left:
            self._bytes_by_owner[owner] = left
        self.held_bytes -= size_bytes
