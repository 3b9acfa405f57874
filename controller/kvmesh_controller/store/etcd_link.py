"""The connection to one etcd member at a time. aetcd's client has no TLS, so its stubs run on our own channels."""

import random
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import grpc
from aetcd import rpc

from kvmesh_api.channels import Dialer
from kvmesh_api.errors import Unavailable
from kvmesh_controller.store.records import Record

CALL_DEADLINE_S = 2.5

_PAGE_RECORDS = 256
_PAGE_DEADLINE_S = 10.0


class EtcdLink:
    """Adds the prefix to keys, and takes it off again."""

    def __init__(self, addresses: Sequence[str], tls: Path | None, prefix: str) -> None:
        # A dialer each, because etcd allows keepalives too seldom to notice a frozen member in time.
        self._members = [(one, Dialer([one], tls, None)) for one in random.sample(addresses, len(addresses))]
        self.prefix = prefix.rstrip("/").encode() + b"/"
        self._connect()

    def move_on(self) -> None:
        """Use the next member from now on."""
        self._members.append(self._members.pop(0))
        self._connect()

    def outdated(self) -> bool:
        """Whether the certificate has been renewed since the stubs were made."""
        return self._members[0][1].channel() is not self._channel

    async def close(self) -> None:
        for _, dialer in self._members:
            await dialer.close()

    async def call(self, method: Any, request: Any, deadline_s: float = CALL_DEADLINE_S) -> Any:
        address = self.address
        try:
            return await method(request, timeout=deadline_s)
        except grpc.RpcError as error:
            raise Unavailable(f"etcd at {address} failed: {error.details()}") from error

    def span(self, start: bytes) -> dict[str, bytes]:
        """The fields of a request for every key that begins with `start`."""
        key = self.prefix + start
        return {"key": key, "range_end": key[:-1] + bytes([key[-1] + 1])}

    def record(self, pair: Any) -> Record:
        return Record(pair.key[len(self.prefix) :], pair.value, pair.lease)

    async def read(self, start: bytes, revision: int) -> AsyncIterator[Record]:
        """Every record whose key begins with `start`, in order, as it was at a revision."""
        request = rpc.RangeRequest(**self.span(start), limit=_PAGE_RECORDS, revision=revision, serializable=True)
        while True:
            page = await self.call(self.kv.Range, request, _PAGE_DEADLINE_S)
            for pair in page.kvs:
                yield self.record(pair)
            if not page.more:
                return
            request.key = page.kvs[-1].key + b"\0"

    def _connect(self) -> None:
        self.address, dialer = self._members[0]
        self._channel = dialer.channel()
        self.kv, self.leases = rpc.KVStub(self._channel), rpc.LeaseStub(self._channel)
        self.watches = rpc.WatchStub(self._channel)


def status_of(error: Unavailable) -> grpc.StatusCode | None:
    """The status that etcd gave for a call that failed."""
    return error.__cause__.code() if isinstance(error.__cause__, grpc.RpcError) else None
