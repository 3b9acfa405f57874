"""One chunk's place in an arena, and who has a claim on it."""

import enum
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from kvmesh_node.core.queue import Queue

PAGE_BYTES = 4096

Extent: TypeAlias = tuple[int, int]
"""An offset in the arena, and a length."""


class State(enum.Enum):
    WRITING = enum.auto()
    CACHED = enum.auto()
    DOOMED = enum.auto()
    """No key leads to it any more. It is freed at its last release."""
    QUARANTINED = enum.auto()
    """A failed write may still land in it."""
    FREE = enum.auto()


def padded(size_bytes: int) -> int:
    """The arena bytes that a chunk of this size takes."""
    return -(-size_bytes // PAGE_BYTES) * PAGE_BYTES


class Chunk:
    """Only its tier changes a chunk, except for `checksum`, which whoever first computes it fills in."""

    __slots__ = (
        "_place",
        "chained",
        "checksum",
        "children",
        "holds",
        "key",
        "leases",
        "linked",
        "parent",
        "queue",
        "size_bytes",
        "state",
        "tenant",
        "transient",
    )

    queue: "Queue"
    """Where the policy keeps it while it is cached."""

    def __init__(
        self, key: bytes, parent: bytes, tenant: bytes, size_bytes: int, chained: bool = True, transient: bool = False
    ) -> None:
        self.key = key
        self.parent = parent
        """The previous chunk's prefix hash. Empty for the first."""
        self.tenant = tenant
        self.size_bytes = size_bytes
        self.chained = chained and bool(parent)
        """It is useless without its parent."""
        self.transient = transient
        self.checksum: int | None = None
        self.state = State.WRITING
        self.holds = 0
        self.leases = 0
        self.children = 0
        self.linked = False
        """It counts among its parent's children."""
        self._place: int | tuple[Extent, ...] = ()

    @property
    def extents(self) -> tuple[Extent, ...]:
        """Where its bytes lie, in order. The lengths sum to `size_bytes`."""
        place = self._place
        return ((place, self.size_bytes),) if isinstance(place, int) else place

    @extents.setter
    def extents(self, extents: tuple[Extent, ...]) -> None:
        # Nearly every chunk has one extent, and a bare offset saves a fifth of a chunk's memory.
        self._place = extents[0][0] if len(extents) == 1 else extents

    def __repr__(self) -> str:
        return f"<Chunk {self.key[-6:].hex()} {self.state.name} holds={self.holds} leases={self.leases}>"
