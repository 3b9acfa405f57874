"""One node's Report stream: it joins, and what it says is written to the store under its lease."""

import logging
import time
from typing import Self

from google.protobuf.message import DecodeError

from kvmesh_api.addresses import split_address
from kvmesh_api.errors import InvalidRequest, Unavailable
from kvmesh_api.limits import check_name, check_protocol
from kvmesh_api.reports import HEARTBEAT_S, MEMBER_TTL_S
from kvmesh_api.v1.controller_pb2 import Join, ReportRequest
from kvmesh_api.v1.records_pb2 import JournalEntry, Member
from kvmesh_controller import metrics
from kvmesh_controller.store import records
from kvmesh_controller.store.contract import Store, Write, cluster_of
from kvmesh_controller.store.records import Record

log = logging.getLogger(__name__)

_RENEW_S = 1.5 * HEARTBEAT_S
"""So an idle node's lease is renewed on every second heartbeat."""


class Session:
    """Every write compares the member record that the join wrote, so a newer stream anywhere fences this one."""

    def __init__(self, store: Store, join: Join, lease: int, *, resumed: bool) -> None:
        self.resumed = resumed
        self._store, self._join, self._lease = store, join, lease
        self._key = records.member_key(join.node)
        self._member = Member(boot_id=join.boot_id, epoch=join.epoch, address=join.address).SerializeToString()
        self._number = join.resume.number if resumed else 0
        self._renewed_at = time.monotonic()

    @classmethod
    async def open(cls, store: Store, join: Join) -> Self:
        """Carry on with the node's journal if the store still has it, and else start an empty one."""
        _check_join(join)
        await store.wait_reachable()
        earlier = await store.get(records.member_key(join.node))
        expected: bytes | None
        if earlier and await _can_resume(store, join, earlier):
            session = cls(store, join, earlier.lease, resumed=True)
            expected = earlier.value
        else:
            if earlier and earlier.lease:
                await store.revoke(earlier.lease)
            session = cls(store, join, await store.grant(), resumed=False)
            expected = earlier.value if earlier and not earlier.lease else None
        if not await store.write(Write(session._key, expected, session._lease, {session._key: session._member})):
            raise Unavailable(f"another stream joined as node {join.node!r} at the same moment")
        metrics.JOINS.labels("resumed" if session.resumed else "new").inc()
        log.info("node %r at %r %s", join.node, join.address, "reconnected" if session.resumed else "joined")
        return session

    async def store(self, request: ReportRequest) -> None:
        if request.HasField("join"):
            raise InvalidRequest("this stream has already joined")
        write, in_doubt = self._write_of(request), False
        if time.monotonic() - self._renewed_at >= _RENEW_S:
            self._renewed_at = time.monotonic()
            if not await self._store.renew(self._lease):
                raise Unavailable("the node's lease has ended; join again")
            # A lease outlives records that somebody deletes, and an idle node has no write by which to find out.
            in_doubt = not self._is_listed()
        if (write.puts or in_doubt) and not await self._store.write(write):
            raise Unavailable("the node's lease has ended, or a newer stream has taken over; join again")
        self._number += request.HasField("entry")
        metrics.SNAPSHOTS.inc(bool(write.deletes))

    async def leave(self) -> None:
        await self._store.revoke(self._lease)
        log.info("node %r left", self._join.node)

    def _is_listed(self) -> bool:
        node = cluster_of(self._store).nodes.get(self._join.node)
        return node is not None and node.lease == self._lease

    def _write_of(self, request: ReportRequest) -> Write:
        node, boot_id = self._join.node, self._join.boot_id
        puts, deletes = {}, None
        for kind in (records.MODELS, records.ENGINES):
            if request.HasField(kind):
                records.check_description(description := getattr(request, kind))
                puts[records.node_key(node, kind)] = description.SerializeToString()
        if request.HasField("entry"):
            entry = self._checked(request.entry)
            puts[records.entry_key(node, boot_id, entry.number, self._join.epoch)] = entry.SerializeToString()
            if start := entry.snapshot_start:
                deletes = records.entry_key(node, boot_id, 0, 0), records.entry_key(node, boot_id, start, 0)
        return Write(self._key, self._member, self._lease, puts, deletes)

    def _checked(self, entry: JournalEntry) -> JournalEntry:
        if entry.number != self._number + 1:
            raise InvalidRequest(f"entry {entry.number} is out of order; the next is {self._number + 1}")
        records.check_entry(entry)
        entry.DiscardUnknownFields()
        return entry


def _check_join(join: Join) -> None:
    check_protocol("the node", join.protocol)
    check_name("the node's name", join.node, required=True)
    check_name("the node's boot id", join.boot_id, required=True)
    if join.address:
        split_address(join.address)
    if not 0 <= join.resume.epoch < join.epoch:
        raise InvalidRequest(f"the epoch is {join.epoch}; it must be above {join.resume.epoch}")


async def _can_resume(store: Store, join: Join, earlier: Record) -> bool:
    """Raises if the name is not this stream's to take."""
    if not earlier.lease:
        return False  # no replica wrote it, and it would never expire
    try:
        member = Member.FromString(earlier.value)
    except DecodeError:
        return False
    if member.boot_id != join.boot_id:
        # Two live nodes cannot listen at one address, so that is a restart. Requiring `first` too means that two
        # which claim the same address cannot keep taking the name from each other.
        if member.address == join.address and join.first:
            return False
        metrics.JOINS.labels("refused").inc()
        raise InvalidRequest(
            f"another node is named {join.node!r}, at {member.address or 'no address'}; give this one its own --name. "
            f"If that one has died, its name is free within {MEMBER_TTL_S} s"
        )
    if member.epoch >= join.epoch:
        raise InvalidRequest(f"the epoch is {join.epoch}, but a stream with epoch {member.epoch} has taken over")
    last_entry = records.entry_key(join.node, join.boot_id, join.resume.number, join.resume.epoch)
    return join.HasField("resume") and await store.get(last_entry) is not None and await store.renew(earlier.lease)
