"""The store of a controller that runs alone."""

import asyncio
import itertools
import time

from kvmesh_api.reports import MEMBER_TTL_S
from kvmesh_controller.cluster import Cluster
from kvmesh_controller.store.contract import Write
from kvmesh_controller.store.records import Record

_TICK_S = 0.5


class MemoryStore:
    """Keeps the records that etcd would. They die with the process, and the nodes then report again."""

    name = "memory"
    reachable = True
    lag_s = 0.0

    def __init__(self) -> None:
        self._cluster = Cluster()
        self.cluster: Cluster | None = self._cluster
        self._records: dict[bytes, Record] = {}
        self._keys: dict[int, set[bytes]] = {}
        self._deadlines: dict[int, float] = {}
        self._leases = itertools.count(1)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            now = time.monotonic()
            expired = [lease for lease, deadline in self._deadlines.items() if deadline < now]
            for lease in expired + self._cluster.damaged():
                await self.revoke(lease)

    async def wait_reachable(self) -> None:
        pass

    async def get(self, key: bytes) -> Record | None:
        return self._records.get(key)

    async def write(self, write: Write) -> bool:
        guard = self._records.get(write.guard)
        if (guard.value if guard else None) != write.expected or write.lease not in self._keys:
            return False
        keys = self._keys[write.lease]
        if write.deletes:
            start, end = write.deletes
            for key in [key for key in keys if start <= key < end]:
                keys.remove(key)
                del self._records[key]
        for key, value in write.puts.items():
            keys.add(key)
            self._records[key] = Record(key, value, write.lease)
            self._cluster.put(self._records[key])
        self._cluster.flush()
        return True

    async def grant(self) -> int:
        lease = next(self._leases)
        self._keys[lease] = set()
        await self.renew(lease)
        return lease

    async def renew(self, lease: int) -> bool:
        if lease in self._keys:
            self._deadlines[lease] = time.monotonic() + MEMBER_TTL_S
        return lease in self._keys

    async def revoke(self, lease: int) -> None:
        self._deadlines.pop(lease, None)
        for key in self._keys.pop(lease, ()):
            del self._records[key]
            self._cluster.delete(key)
