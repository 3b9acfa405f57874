"""Which holders Locate names."""

from collections import Counter

import pytest

from kvmesh_api.errors import InvalidRequest, NotFound
from kvmesh_api.v1.controller_pb2 import LocateRequest
from kvmesh_api.v1.model_pb2 import DISK, HOST, EngineStatus
from kvmesh_controller import locating
from kvmesh_controller.locating import Locator
from support.members import MODEL, keys_of
from support.pictures import Picture

TOKENS = list(range(4))
KEYS = keys_of(TOKENS)
REQUEST = {"namespaces": [KEYS[0][:16]], "hashes": b"".join(key[16:] for key in KEYS)}


def holding(**keys_by_node):
    picture = Picture()
    for name, (keys, tier) in keys_by_node.items():
        picture.node(name, EngineStatus(model=MODEL))
        picture.hold(name, keys, tier)
    return picture


def named(picture, locator=None, **fields):
    response = (locator or Locator()).locate(picture.cluster, LocateRequest(**fields))
    return {one.node: list(one.tiers) for one in response.holdings}


def test_a_hot_prefix_is_given_to_its_holders_in_turn():
    picture, locator = holding(**{f"n{number}": (KEYS, HOST) for number in range(30)}), Locator()
    turns = Counter(name for _ in range(20) for name in named(picture, locator, **REQUEST))
    assert len(turns) == 30 and set(turns.values()) == {2}


def test_memory_comes_before_disk_and_a_rare_tail_is_still_found():
    picture = holding(
        **{f"disk{number}": (KEYS[:3], DISK) for number in range(5)},
        **{f"host{number}": (KEYS[:3], HOST) for number in range(3)},
        tail=(KEYS[3:], DISK),
    )
    expected = {f"host{number}": [HOST, HOST, HOST, 0] for number in range(3)}
    assert named(picture, **REQUEST) == {**expected, "tail": [0, 0, 0, DISK]}
    assert len(named(picture, model="model", tokens=TOKENS)) == 9


def test_neither_the_asker_nor_a_dead_node_is_named():
    picture = holding(asker=(KEYS, HOST), dead=(KEYS, HOST), other=(KEYS[:1], HOST))
    picture.drop("dead")
    assert named(picture, node="asker", **REQUEST) == {"other": [HOST, 0, 0, 0]}


def test_an_answer_too_large_is_cut_for_a_node_and_refused_to_an_operator(monkeypatch):
    monkeypatch.setattr(locating, "_MAX_ANSWER_BYTES", 50)
    picture = holding(a=(KEYS, HOST), b=(KEYS, HOST), c=(KEYS, HOST))
    assert len(named(picture, **REQUEST)) == 2
    with pytest.raises(InvalidRequest, match="fewer tokens"):
        named(picture, model="model", tokens=TOKENS)


def test_an_operator_is_told_the_models_there_are_and_salts_stay_apart():
    picture = holding(a=(KEYS, HOST))
    assert named(picture, model="model", tokens=TOKENS, salt="acme") == {}
    with pytest.raises(NotFound, match="it has 'model'"):
        named(picture, model="other", tokens=TOKENS)
