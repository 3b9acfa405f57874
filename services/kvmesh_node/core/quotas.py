"""A cap on each tenant's bytes. A tenant at its cap evicts its own least recently used chunks."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

from kvmesh_node.core.chunk import Chunk, padded
from kvmesh_node.core.queue import Queue


@dataclass(slots=True)
class _Tenant:
    used_bytes: int = 0
    queue: Queue = field(default_factory=Queue)


class Quotas:
    def __init__(self, quota_bytes: int) -> None:
        self.quota_bytes = quota_bytes
        self._tenants: dict[bytes, _Tenant] = {}

    def used_bytes(self, tenant: bytes) -> int:
        """What the tenant's chunks take, in any state."""
        return self._tenants[tenant].used_bytes if tenant in self._tenants else 0

    def charge(self, chunk: Chunk) -> None:
        if chunk.tenant not in self._tenants:
            self._tenants[chunk.tenant] = _Tenant()
        self._tenants[chunk.tenant].used_bytes += padded(chunk.size_bytes)

    def refund(self, chunk: Chunk) -> None:
        tenant = self._tenants[chunk.tenant]
        tenant.used_bytes -= padded(chunk.size_bytes)
        if not tenant.used_bytes:
            del self._tenants[chunk.tenant]

    def queue(self, tenant: bytes) -> Queue:
        """The cached chunks of a tenant that has been charged."""
        return self._tenants[tenant].queue

    def use(self, chunks: Iterable[Chunk]) -> None:
        for tenant, run in groupby(chunks, attrgetter("tenant")):
            self.queue(tenant).use(run)
