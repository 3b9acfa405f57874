"""A node's journal, through the real session and store, to a replica that follows and one that loads."""

import asyncio
import random

import numpy as np
import pytest

from kvmesh_api.errors import InvalidRequest, Unavailable
from kvmesh_api.keys import placement_ids_of_keys
from kvmesh_api.limits import PROTOCOL
from kvmesh_api.v1.controller_pb2 import Join, ReportRequest
from kvmesh_api.v1.model_pb2 import DISK, HOST
from kvmesh_api.v1.records_pb2 import JournalEntry
from kvmesh_controller.cluster import Cluster
from kvmesh_controller.session import Session
from kvmesh_controller.store.memory import MemoryStore
from kvmesh_node.membership import journal as journal_module
from kvmesh_node.membership.journal import Journal
from support.fuzzing import mutated_bytes
from support.members import Stock

KEYS = [random.Random(number).randbytes(32) for number in range(500)]


@pytest.fixture(autouse=True)
def small_journals(monkeypatch):
    for name, value in {"MAX_ENTRY_IDS": 40, "_MIN_FOLD_WEIGHT": 200, "MAX_CHANGES": 400}.items():
        monkeypatch.setattr(journal_module, name, value)


def join(epoch=1, **fields):
    return Join(**{"protocol": PROTOCOL, "node": "a/b %", "boot_id": "boot", "epoch": epoch, **fields})


class Rig:
    def __init__(self):
        self.store, self.stock, self.epoch = MemoryStore(), Stock(), 0
        self.journal = Journal(self.stock)

    async def connect(self):
        self.epoch += 1
        self.session = await Session.open(self.store, join(self.epoch, resume=self.journal.position))
        self.journal.begin(self.epoch, self.session.resumed)

    async def send(self, *, stored=True, acknowledged=True):
        if self.journal.overflowed:
            await self.connect()
        entry = self.journal.next_entry()
        if entry and stored:
            await self.session.store(ReportRequest(entry=entry))
        if not (stored and acknowledged):
            await self.connect()
        elif entry:
            self.journal.acknowledge(entry)
        return entry

    async def settle(self):
        while await self.send():
            pass

    def change(self, rng, count):
        self.stock.set(rng.sample(KEYS, count), rng.choice([HOST, DISK, 0]), self.journal.changed)

    def records(self):
        return sorted(self.store._records.values())

    def truth(self):
        return [self.stock.tier_of(key) for key in KEYS]


def loaded(records):
    cluster = Cluster(loading=True)
    for record in records:
        cluster.put(record)
    cluster.finish_loading()
    return cluster


def tiers_in(cluster):
    tiers, rows = cluster.placement.find(placement_ids_of_keys(b"".join(KEYS)), cluster.placement.holders)
    return np.max(tiers[rows], axis=1, initial=0).tolist()


@pytest.mark.parametrize("seed", range(6))
def test_replicas_match_the_node_whatever_is_lost_on_the_way(seed):
    async def scenario():
        rng, rig, most_records, folds = random.Random(seed), Rig(), 0, 0
        rig.change(rng, 300)
        await rig.connect()
        for step in range(600):
            rig.change(rng, rng.choice([0, 0, 1, 5, 30, 450 if rng.random() < 0.02 else 2]))
            entry = await rig.send(stored=rng.random() > 0.05, acknowledged=rng.random() > 0.05)
            folds += bool(entry and entry.snapshot_start)
            most_records = max(most_records, len(rig.records()))
            if rng.random() < 0.003:
                await rig.store.revoke(rig.records()[0].lease)
                await rig.connect()
            if step % 10 == 0:
                assert not loaded(rig.records()).damaged()
            if step % 100 == 99:
                await rig.settle()
                assert tiers_in(rig.store.cluster) == tiers_in(loaded(rig.records())) == rig.truth()
        assert not rig.store.cluster.damaged()
        assert folds > 5 and most_records < 100

    asyncio.run(scenario())


def test_damaged_or_missing_records_never_raise_and_a_gap_is_always_noticed():
    async def written():
        rng, rig = random.Random(0), Rig()
        await rig.connect()
        for _ in range(40):
            rig.change(rng, 20)
            await rig.send()
        return rig.records()

    records, rng = asyncio.run(written()), random.Random(1)
    for gap in range(1, len(records) - 1):
        assert loaded(records[:gap] + records[gap + 1 :]).damaged() == [records[0].lease]
    noticed = 0
    for _ in range(400):
        at, field = rng.randrange(len(records)), rng.choice(["key", "value"])
        damaged = records[at]._replace(**{field: mutated_bytes(getattr(records[at], field), rng)})
        noticed += bool(loaded([*records[:at], damaged, *records[at + 1 :]]).damaged())
    assert noticed > 100


def test_a_newer_stream_fences_an_older_one():
    async def scenario():
        rig = Rig()
        await rig.connect()
        await rig.settle()
        frozen, number = rig.session, rig.journal.position.number
        await rig.connect()
        assert rig.session.resumed
        with pytest.raises(Unavailable, match="taken over"):
            await frozen.store(ReportRequest(entry=JournalEntry(number=number + 1, host=bytes(8))))
        with pytest.raises(InvalidRequest, match="epoch 2 has taken over"):
            await Session.open(rig.store, join(1))
        await rig.session.store(ReportRequest(entry=JournalEntry(number=number + 1)))
        assert len(rig.store.cluster.placement) == 0

    asyncio.run(scenario())


def test_only_a_restart_at_the_same_address_takes_a_live_name():
    async def scenario():
        store = MemoryStore()
        old = await Session.open(store, join(address="a:1", first=True))
        await old.store(ReportRequest(entry=JournalEntry(number=1, host=bytes(8))))
        with pytest.raises(InvalidRequest, match="another node is named 'a/b %', at a:1"):
            await Session.open(store, join(boot_id="twin", address="b:1", first=True))
        assert len(store.cluster.placement) == 1
        assert not (await Session.open(store, join(boot_id="next", address="a:1", first=True))).resumed
        assert len(store.cluster.placement) == 0
        with pytest.raises(InvalidRequest, match="another node"):
            await Session.open(store, join(2, address="a:1"))

    asyncio.run(scenario())
