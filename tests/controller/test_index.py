"""The placement index, against dicts."""

import random

import numpy as np
import pytest

from kvmesh_api.v1.model_pb2 import DISK, HOST
from kvmesh_controller.index import placement as placement_module
from kvmesh_controller.index import table as table_module
from kvmesh_controller.index.placement import Placement
from kvmesh_controller.index.table import Table


def seen(placement, ids):
    tiers, rows = placement.find(np.array(ids, np.uint64), holders := placement.holders)
    by_chunk = tiers[rows]
    return {(int(holders[j]), ids[i]): by_chunk[i, j] for i, j in zip(*by_chunk.nonzero(), strict=True)}


def put(placement, holder, ids, tier):
    placement.update(holder, np.array(ids, np.uint64), np.full(len(ids), tier, np.uint8))


@pytest.mark.parametrize("mean_load", [5, 14])
def test_the_table_matches_a_dict_as_it_grows_spills_and_discards(mean_load, monkeypatch):
    monkeypatch.setattr(table_module, "_MEAN_LOAD", mean_load)
    monkeypatch.setattr(table_module, "_SCAN_BUCKETS", 64)
    rng = np.random.default_rng(mean_load)
    universe = np.concatenate([rng.integers(1, 2**64, 30_000, np.uint64), np.arange(1, 10_000, dtype=np.uint64)])
    table, model, discarding = Table(), {}, iter(())
    for step in range(60):
        ids = rng.choice(universe, rng.integers(0, 3000), replace=False)
        values = rng.integers(0, 5 if step < 20 else 4, len(ids), np.uint32)
        table.update(ids, lambda old, values=values: values)
        model.update(zip(ids.tolist(), values.tolist(), strict=True))
        discarding = table.discard([4]) if step == 20 else discarding
        next(discarding, None)
    list(discarding)
    expected = [model.get(one, 0) % 4 for one in universe.tolist()]
    assert table.get(universe).tolist() == expected
    assert len(table) == np.count_nonzero(expected)


@pytest.mark.parametrize("seed", range(4))
def test_placement_matches_a_dict_while_holders_come_go_and_are_swept(seed, monkeypatch):
    monkeypatch.setattr(table_module, "_SCAN_BUCKETS", 64)
    rng = random.Random(seed)
    universe = [rng.getrandbits(64) for _ in range(600)]
    placement, model, sweep = Placement(), {}, iter(())
    holders = [placement.add_holder() for _ in range(8)]
    for step in range(400):
        holder = rng.choice(holders)
        if rng.random() < 0.05:
            placement.remove_holder(holder)
            model = {key: tier for key, tier in model.items() if key[0] != holder}
            holders[holders.index(holder)] = placement.add_holder()
        else:
            ids = rng.choices(universe, k=rng.randint(0, 120))
            tiers = rng.choices([HOST, DISK, 0], k=len(ids))
            placement.update(holder, np.array(ids, np.uint64), np.array(tiers, np.uint8))
            model.update(zip(((holder, one) for one in ids), tiers, strict=True))
        if next(sweep, "ended") == "ended":
            sweep = placement.sweep()
        if step % 20 == 0:
            model = {key: tier for key, tier in model.items() if tier}
            assert seen(placement, universe) == model
            assert len(placement) == len(model)
    for holder in holders:
        placement.remove_holder(holder)
    list(sweep)
    list(placement.sweep())
    assert placement.entries == (0, 0)


def test_a_prefix_on_a_thousand_nodes_takes_one_set_and_one_entry_a_chunk():
    placement, ids = Placement(), list(range(1, 65))
    for _ in range(1000):
        put(placement, placement.add_holder(), ids, HOST)
    assert (len(placement), placement.entries) == (64_000, (64, 1))
    assert len(seen(placement, ids[:1])) == 1000


def test_the_id_zero_is_a_chunk_like_any_other():
    placement = Placement()
    put(placement, holder := placement.add_holder(), [0, 7], DISK)
    assert seen(placement, [0, 7, 8]) == {(holder, 0): DISK, (holder, 7): DISK}


def test_an_answer_with_too_many_sets_keeps_its_leading_chunks(monkeypatch):
    monkeypatch.setattr(placement_module, "MAX_SETS", 3)
    placement = Placement()
    for one in (14, 13, 12, 11, 10):
        put(placement, placement.add_holder(), [one], HOST)
    assert sorted(one for _, one in seen(placement, [10, 11, 12, 13, 14])) == [10, 11, 12]
