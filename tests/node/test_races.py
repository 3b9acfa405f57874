"""Things that happen in the middle of something else, with the parts of a node in this process to say when."""

import asyncio
import os
import resource
import socket
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

from kvmesh_api.hashes import hash_tokens, split_hashes
from kvmesh_api.limits import LEASE_S
from kvmesh_api.sockets import companion_of
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_api.v1.admin_pb2 import ClearRequest
from kvmesh_api.v1.model_pb2 import BOTH, HOST, Engine, LayerGroup, Model, Namespace
from kvmesh_node.admin import removal
from kvmesh_node.admin.prefixes import Target
from kvmesh_node.config import NodeConfig
from kvmesh_node.core import leases
from kvmesh_node.parts import Parts
from kvmesh_node.paths.lookups import Lookup, Shape
from kvmesh_node.paths.reader import Reader
from kvmesh_node.peers import sources
from kvmesh_node.peers.finder import Findings
from kvmesh_node.sessions import session
from kvmesh_node.sessions.service import CacheService
from support.disk_rig import eventually, in_loop

MODEL = Model(name="m", weights="w", chunk_tokens=1, world=1, groups=[LayerGroup(block_tokens=1)])
PREFIX = hash_tokens(range(5), 1)
HASHES = split_hashes(PREFIX.hashes)


@asynccontextmanager
async def node_with_four_chunks(directory, *, only_on_disk=False):
    config = NodeConfig(socket=directory / "s", host_bytes=1 << 20, disks=(directory,), disk_bytes=16 << 20)
    parts = Parts(config, None)
    tiers = parts.tiers
    await tiers.open()
    try:
        await tiers.grow(lambda *_: None)
        wants = tiers.catalog.learn(Namespace(model=MODEL, chunk_bytes=4096)).wants(HASHES, PREFIX.tenant, range(5))
        for want in wants[:4]:
            tiers.host.commit(tiers.reserve(want))
        await eventually(lambda: len(tiers.disk) == 4)
        if only_on_disk:
            await removal.clear(tiers, ClearRequest(tiers=[HOST]))
        yield parts, wants
    finally:
        await parts.tasks.cancel()
        await tiers.disk.close(20)


@in_loop
async def test_a_load_from_disk_in_the_middle_of_a_clear_brings_nothing_back(tmp_path, monkeypatch):
    async with node_with_four_chunks(tmp_path, only_on_disk=True) as (parts, wants):
        tiers = parts.tiers
        monkeypatch.setattr(removal, "_SLICE", 1)
        clearing = asyncio.create_task(removal.clear(tiers, ClearRequest()))
        await asyncio.sleep(0)
        loading = tiers.reserve(next(want for want in wants if want.key == tiers.disk.keys()[0]))
        await asyncio.sleep(0)
        tiers.host.commit(loading)
        assert await clearing == 4
        assert not any(tiers.has(want.key) for want in wants)


@in_loop
async def test_a_lookup_does_not_promise_what_went_while_it_asked_peers(tmp_path):
    async with node_with_four_chunks(tmp_path) as (parts, _):

        async def locate(*_):
            await removal.clear(parts.tiers, ClearRequest())
            return Findings()

        parts.finder.locate = locate
        lookup = Lookup(parts.tiers, Shape(MODEL), PREFIX.hashes, PREFIX.tenant)
        await parts.lookups.add_peers(lookup, "lease")
        assert parts.lookups.finish(lookup, "lease").chunks == 0


@in_loop
async def test_a_disk_that_refuses_a_read_is_asked_once(tmp_path):
    async with node_with_four_chunks(tmp_path, only_on_disk=True) as (parts, wants):
        asked = []

        async def refuse(chunk):
            asked.append(chunk.key)
            return False

        parts.tiers.disk.read = refuse
        reader = Reader(parts.tiers, parts.loader, "reader", wants[:1])
        assert await reader.next() == []
        reader.close()
        assert (len(asked), parts.tiers.host.holds) == (1, 0)


@in_loop
async def test_a_long_prefetch_does_not_forget_its_peers(tmp_path, monkeypatch):
    class Holder:
        usable, address = True, "127.0.0.1:1"

    def known_after(seconds):
        monkeypatch.setattr(sources, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + seconds))
        parts.finder.expire()
        return parts.loader.can_have(wants[4])

    async with node_with_four_chunks(tmp_path) as (parts, wants):
        async with Target(Shape(MODEL), HASHES, PREFIX.tenant).wants(parts):
            parts.sources.add(wants[4].key, Holder(), HOST)
            assert known_after(2 * LEASE_S)
        assert not known_after(4 * LEASE_S)


@in_loop
async def test_a_client_that_never_releases_cannot_fill_the_table_of_leases(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "MAX_LEASED_CHUNKS", 40)
    monkeypatch.setattr(session, "_MAX_LEASED_CHUNKS", 10)
    async with node_with_four_chunks(tmp_path) as (parts, wants):
        greedy = session.Session(parts, bool)
        greedy.handle(pb.Call(register=pb.Register(cache=1, model=MODEL, engine=Engine(id="e", role=BOTH))))
        for call in range(1, 20):
            greedy.handle(pb.Call(id=call, lookup=pb.Lookup(cache=1, hashes=PREFIX.hashes, tenant=PREFIX.tenant)))
        assert parts.hand_offs.keep(bytes(16), wants[0].space, [wants[0].key], 60)
        assert (greedy, 19) in parts.tiers.leases


@in_loop
async def test_a_node_without_descriptors_waits_for_some_before_it_admits_a_client(tmp_path, caplog):
    async with node_with_four_chunks(tmp_path) as (parts, _):
        service, limits = CacheService(parts), resource.getrlimit(resource.RLIMIT_NOFILE)
        service.listen(tmp_path / "s")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
            client.connect(os.fspath(companion_of(tmp_path / "s")))
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            try:
                for _ in range(20):
                    await asyncio.sleep(0)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert len(caplog.records) == 1
            await eventually(lambda: len(service))
        service.close()
