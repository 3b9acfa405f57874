"""Group commit: many nodes' writes share one etcd transaction, and so one sync of its log."""

import asyncio
import time
from collections import deque
from typing import Any

from aetcd import rpc

from kvmesh_api.errors import Unavailable
from kvmesh_controller.store.contract import Write
from kvmesh_controller.store.etcd_link import EtcdLink

# etcd takes 128 operations, counting those of the largest nested transaction, and 1.5 MiB.
_MAX_WRITES = 100
_FULL_BYTES = 512 << 10
_MAX_UNSEEN = 1024


class EtcdWrites:
    """Each write is a nested transaction with its own guard. A stream has one write waiting at most."""

    def __init__(self, link: EtcdLink) -> None:
        self._link = link
        self._waiting: deque[tuple[Write, asyncio.Future[bool]]] = deque()
        self._wake = asyncio.Event()
        self._unseen: deque[tuple[int, float]] = deque()

    async def write(self, write: Write) -> bool:
        outcome: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting.append((write, outcome))
        self._wake.set()
        return await outcome

    def lag_s(self, revision: int) -> float:
        """The age of our oldest transaction that a watch at this revision has not seen."""
        while self._unseen and self._unseen[0][0] <= revision:
            self._unseen.popleft()
        return time.monotonic() - self._unseen[0][1] if self._unseen else 0.0

    def forget_revisions(self) -> None:
        self._unseen.clear()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while batch := self._take_batch():
                await self._commit(batch)

    def _take_batch(self) -> list[tuple[Write, asyncio.Future[bool]]]:
        batch: dict[bytes, tuple[Write, asyncio.Future[bool]]] = {}
        size_bytes = 0
        # A transaction may not write a key twice, as a node's old and new streams could.
        while self._waiting and self._waiting[0][0].guard not in batch:
            write, outcome = self._waiting.popleft()
            if not outcome.done():
                batch[write.guard] = write, outcome
                size_bytes += len(write.guard) + len(write.expected or b"")
                size_bytes += sum(len(key) + len(value) for key, value in write.puts.items())
            if len(batch) == _MAX_WRITES or size_bytes >= _FULL_BYTES:
                break
        return list(batch.values())

    async def _commit(self, batch: list[tuple[Write, asyncio.Future[bool]]]) -> None:
        request, started = rpc.TxnRequest(), time.monotonic()
        for write, _ in batch:
            self._fill(request.success.add().request_txn, write)
        try:
            response = await self._link.call(self._link.kv.Txn, request)
        except Unavailable as error:
            # It is never tried again: it may yet land, and only a higher epoch puts a later write safely after it.
            for _, outcome in [*batch, *self._waiting]:
                if not outcome.done():
                    outcome.set_exception(Unavailable(str(error)))
            self._waiting.clear()
            return
        results = [one.response_txn.succeeded for one in response.responses]
        if any(results) and len(self._unseen) < _MAX_UNSEEN:
            self._unseen.append((response.header.revision, started))
        for (_, outcome), succeeded in zip(batch, results, strict=True):
            if not outcome.done():
                outcome.set_result(succeeded)

    def _fill(self, transaction: Any, write: Write) -> None:
        prefix = self._link.prefix
        if write.expected is None:
            transaction.compare.add(key=prefix + write.guard, target=rpc.Compare.VERSION, version=0)
        else:
            transaction.compare.add(key=prefix + write.guard, target=rpc.Compare.VALUE, value=write.expected)
        for key, value in write.puts.items():
            put = transaction.success.add().request_put
            put.key, put.value, put.lease = prefix + key, value, write.lease
        if write.deletes:
            delete = transaction.success.add().request_delete_range
            delete.key, delete.range_end = (prefix + key for key in write.deletes)
