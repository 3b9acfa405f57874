"""The etcd leases of the nodes that report to this replica."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from aetcd import rpc

from kvmesh_api.errors import Unavailable
from kvmesh_api.reports import MEMBER_TTL_S
from kvmesh_controller.racing import until_first
from kvmesh_controller.store.etcd_link import EtcdLink, status_of

_RENEW_DEADLINE_S = 3.0
"""Long enough to change members; short enough for the node to find another replica before its lease ends."""
_STREAMS = 32
"""A stream carries one message in a turn of the loop, and a busy replica's turns are long."""


class EtcdLeases:
    """Renewals share a few streams. Those that a failed member left unanswered go to the next."""

    def __init__(self, link: EtcdLink) -> None:
        self._link = link
        self._unanswered: dict[int, asyncio.Future[bool]] = {}
        self._unsent: asyncio.Queue[int] | None = None

    async def grant(self) -> int:
        response = await self._link.call(self._link.leases.LeaseGrant, rpc.LeaseGrantRequest(TTL=MEMBER_TTL_S))
        return int(response.ID)

    async def revoke(self, lease: int) -> None:
        try:
            await self._link.call(self._link.leases.LeaseRevoke, rpc.LeaseRevokeRequest(ID=lease))
        except Unavailable as error:
            if status_of(error) is not grpc.StatusCode.NOT_FOUND:
                raise

    async def renew(self, lease: int) -> bool:
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._unanswered[lease] = answer
        if self._unsent:
            self._unsent.put_nowait(lease)
        try:
            async with asyncio.timeout(_RENEW_DEADLINE_S):
                return await answer
        except TimeoutError:
            raise Unavailable(f"etcd did not renew a lease in {_RENEW_DEADLINE_S:.0f} s") from None
        finally:
            if self._unanswered.get(lease) is answer:
                del self._unanswered[lease]

    async def run(self) -> None:
        """Carry renewals to the current member, until a stream breaks."""
        self._unsent = unsent = asyncio.Queue[int]()
        for lease in self._unanswered:
            unsent.put_nowait(lease)
        try:
            await until_first(*(self._carry(unsent) for _ in range(_STREAMS)))
        finally:
            self._unsent = None

    async def _carry(self, unsent: asyncio.Queue[int]) -> None:
        async def requests() -> AsyncIterator[Any]:
            while True:
                yield rpc.LeaseKeepAliveRequest(ID=await unsent.get())

        stream = self._link.leases.LeaseKeepAlive(requests())
        try:
            async for response in stream:
                if (answer := self._unanswered.get(response.ID)) and not answer.done():
                    answer.set_result(response.TTL > 0)
        finally:
            stream.cancel()
