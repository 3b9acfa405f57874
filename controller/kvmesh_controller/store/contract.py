"""What a controller needs of a store."""

from typing import NamedTuple, Protocol

from kvmesh_api.errors import Unavailable
from kvmesh_controller.cluster import Cluster
from kvmesh_controller.store.records import Record


class Write(NamedTuple):
    """Changes that are made together, and only while `guard` has the value `expected`. None expects no value."""

    guard: bytes
    expected: bytes | None
    lease: int
    puts: dict[bytes, bytes]
    deletes: tuple[bytes, bytes] | None = None
    """The keys from the first, up to but not including the second."""


class Store(Protocol):
    """Records under leases. Calls raise Unavailable when it cannot be reached; a write may then still land."""

    name: str
    cluster: Cluster | None
    """What the records say, kept up to date by `run`. None until they have been read; replaced if read again."""

    @property
    def reachable(self) -> bool: ...

    @property
    def lag_s(self) -> float:
        """How far `cluster` is behind the records."""

    async def run(self) -> None:
        """Runs until it is cancelled. Raises InvalidRequest for records that this release cannot read."""

    async def wait_reachable(self) -> None:
        """Wait a little, if need be."""

    async def get(self, key: bytes) -> Record | None: ...

    async def write(self, write: Write) -> bool:
        """False if the guard failed."""

    async def grant(self) -> int:
        """A new lease, which lasts MEMBER_TTL_S."""

    async def renew(self, lease: int) -> bool:
        """False if the lease has ended."""

    async def revoke(self, lease: int) -> None:
        """Delete the lease and its records. Harmless twice."""


def cluster_of(store: Store) -> Cluster:
    if store.cluster is None:
        raise Unavailable("this controller has not read etcd yet; if that lasts, its log says why")
    return store.cluster
