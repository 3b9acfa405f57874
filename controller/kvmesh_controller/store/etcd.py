"""The store that replicas share. Each reads all of it, and then follows its changes."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from typing import Any

import grpc
from aetcd import rpc
from google.protobuf.message import DecodeError

from kvmesh_api.errors import InvalidRequest, Unavailable
from kvmesh_api.v1.records_pb2 import StoreFormat
from kvmesh_controller.cluster import Cluster
from kvmesh_controller.config import ControllerConfig
from kvmesh_controller.racing import until_first
from kvmesh_controller.store.contract import Write
from kvmesh_controller.store.etcd_leases import EtcdLeases
from kvmesh_controller.store.etcd_link import EtcdLink
from kvmesh_controller.store.etcd_writes import EtcdWrites
from kvmesh_controller.store.records import FORMAT, FORMAT_KEY, MEMBERS, Record, node_key

log = logging.getLogger(__name__)

_PROBE_S = 0.5
_PROBE_DEADLINE_S = 1.5
_RETRY_S = 0.1
_WAIT_S = 2.0
_TURN_S = 0.001
"""How long applying records may keep the loop."""


class EtcdStore:
    """While etcd is away, `cluster` stays as it was."""

    name = "etcd"

    def __init__(self, config: ControllerConfig) -> None:
        self.cluster: Cluster | None = None
        self._link = EtcdLink(config.etcd, config.etcd_tls, config.etcd_prefix)
        self._writes, self._leases = EtcdWrites(self._link), EtcdLeases(self._link)
        self.grant, self.renew, self.revoke = self._leases.grant, self._leases.renew, self._leases.revoke
        self._history_s = config.history_s
        self._history: deque[tuple[float, int]] = deque()
        self._reachable = asyncio.Event()
        self._store_id = b""
        """Of the store that `cluster` was read from. Empty if it has to be read again."""
        self._revision = 0
        self._followed_at = self._turn_started = time.monotonic()
        self._complained = False

    @property
    def reachable(self) -> bool:
        return self._reachable.is_set()

    @property
    def lag_s(self) -> float:
        return self._writes.lag_s(self._revision) if self.reachable else time.monotonic() - self._followed_at

    async def wait_reachable(self) -> None:
        try:
            async with asyncio.timeout(_WAIT_S):
                await self._reachable.wait()
        except TimeoutError:
            raise Unavailable("this controller cannot reach etcd, or is still reading it") from None

    async def get(self, key: bytes) -> Record | None:
        response = await self._link.call(self._link.kv.Range, rpc.RangeRequest(key=self._link.prefix + key))
        return self._link.record(response.kvs[0]) if response.kvs else None

    async def write(self, write: Write) -> bool:
        return await self._writes.write(write)

    async def run(self) -> None:
        try:
            await until_first(self._writes.run(), self._keep_following())
        finally:
            await self._link.close()

    async def _keep_following(self) -> None:
        while True:
            try:
                await self._follow()
            except (Unavailable, grpc.RpcError) as error:
                if not self._complained:
                    reason = error.details() if isinstance(error, grpc.RpcError) else str(error)
                    log.warning("cannot follow etcd at %s, and will keep trying: %r", self._link.address, reason)
                self._complained = True
            self._reachable.clear()
            self._link.move_on()
            await asyncio.sleep(_RETRY_S)

    async def _follow(self) -> None:
        """Follow one member, until anything goes wrong with it."""
        store_id, revision = await self._probe()
        if self.cluster is None or store_id != self._store_id:
            self.cluster = await self._load(revision)
            self._store_id, self._revision = store_id, revision
            self._history.clear()
            self._writes.forget_revisions()
        log.info("following etcd at %s", self._link.address)
        self._complained = False
        self._reachable.set()
        await until_first(self._watch(self.cluster), self._leases.run(), self._keep_probing(), self._tidy(self.cluster))

    async def _probe(self) -> tuple[bytes, int]:
        """The store's id and revision, through a quorum. An empty store is given an id."""
        known, key = self._revision, self._link.prefix + FORMAT_KEY
        response = await self._link.call(self._link.kv.Range, rpc.RangeRequest(key=key), _PROBE_DEADLINE_S)
        if not response.kvs:
            fresh = StoreFormat(version=FORMAT, id=secrets.token_bytes(16)).SerializeToString()
            await self.write(Write(FORMAT_KEY, None, 0, {FORMAT_KEY: fresh}))
            return await self._probe()
        if response.header.revision < known:
            self._store_id = b""
        return _read_format(response.kvs[0].value, key).id, response.header.revision

    async def _keep_probing(self) -> None:
        """A watch is silent both when nothing changes, and when its member is frozen or cut off from the others."""
        while not self._link.outdated():
            self._followed_at = time.monotonic()
            await asyncio.sleep(_PROBE_S)
            if (await self._probe())[0] != self._store_id:
                raise Unavailable("it has lost its records; the nodes will report again")

    async def _load(self, revision: int) -> Cluster:
        started, cluster = time.monotonic(), Cluster(loading=True)
        async for record in self._link.read(MEMBERS, revision):
            cluster.put(record)
        # Node by node, since etcd takes time over all the keys in a range for each page of it.
        for name in list(cluster.nodes):
            async for record in self._link.read(node_key(name), revision):
                cluster.put(record)
                await self._share_loop()
        cluster.finish_loading()
        sizes = len(cluster.nodes), len(cluster.placement), time.monotonic() - started
        log.info("read %d nodes and %d placements from etcd in %.1f s", *sizes)
        return cluster

    async def _watch(self, cluster: Cluster) -> None:
        # The last revision is applied again, which is harmless. Starting at the next would be unsafe: if history was
        # compacted to exactly that one, etcd 3.4 accepts the watch, and leaves out that revision's deletions.
        create = rpc.WatchCreateRequest(**self._link.span(b""), start_revision=self._revision, fragment=True)
        stream = self._link.watches.Watch()
        try:
            with contextlib.suppress(asyncio.InvalidStateError):
                await stream.write(rpc.WatchRequest(create_request=create))
            async for response in stream:
                if response.canceled:
                    self._store_id = b""
                    raise Unavailable("the changes that this replica had yet to see were compacted")
                await self._apply(cluster, response)
        finally:
            stream.cancel()

    async def _apply(self, cluster: Cluster, response: Any) -> None:
        for event in response.events:
            self._revision = max(self._revision, event.kv.mod_revision - 1)
            if event.type == rpc.Event.DELETE:
                cluster.delete(event.kv.key[len(self._link.prefix) :])
            else:
                cluster.put(self._link.record(event.kv))
                await self._share_loop()
        cluster.flush()
        if response.events and not response.fragment:
            self._revision = response.events[-1].kv.mod_revision

    async def _share_loop(self) -> None:
        if time.monotonic() - self._turn_started > _TURN_S:
            await asyncio.sleep(0)
            self._turn_started = time.monotonic()

    async def _tidy(self, cluster: Cluster) -> None:
        """Have nodes with damaged records report again, and compact history. Every replica does; the first wins."""
        while True:
            await asyncio.sleep(_PROBE_S)
            for lease in cluster.damaged():
                await self.revoke(lease)
            now = time.monotonic()
            if not self._history or now - self._history[-1][0] >= self._history_s / 3:
                self._history.append((now, self._revision))
            if now - self._history[0][0] >= self._history_s:
                _, revision = self._history.popleft()
                with contextlib.suppress(Unavailable):
                    await self._link.call(self._link.kv.Compact, rpc.CompactionRequest(revision=revision))


def _read_format(value: bytes, key: bytes) -> StoreFormat:
    found = StoreFormat()
    with contextlib.suppress(DecodeError):
        found = StoreFormat.FromString(value)
    if found.version > FORMAT:
        raise InvalidRequest(
            f"etcd holds records of format {found.version}, and this release reads format {FORMAT}; "
            "upgrade kvmesh, or give another --etcd-prefix"
        )
    if not found.version or not found.id:
        raise InvalidRequest(f"etcd's key {key.decode()!r} was not written by kvmesh; give another --etcd-prefix")
    return found
