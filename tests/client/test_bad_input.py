import os

import numpy as np
import pytest
import torch

import kvmesh
from kvmesh_api import limits, sockets
from support.pages import Pages, prompt

IDS = list(range(32))

BAD_IDS = {
    "block id 256 is out of range": [256, *IDS[1:]],
    "block id -1 is out of range": [-1, *IDS[1:]],
    "block id 5 is repeated": [5, *IDS[1:]],
    "too few block ids: 512 tokens fill 32 blocks, and 31": IDS[1:],
    "integers, not float64": [0.5, *IDS[1:]],
    "integers, not torch.float32": torch.ones(32),
    "of shape": [IDS],
    "None past skip_tokens": [None, *IDS[1:]],
    "flat list": [2**70, *IDS[1:]],
    "not NoneType": None,
    "dict of lists by layer group": {"nope": IDS},
}
BAD_TOKENS = {
    "token -1 at position 3 is negative": [1, 2, 3, -1],
    "token -7 at position 0": np.array([-7]),
    "token 4294967296 at position 0": [2**32],
    "token 2147483648 at position 1": [0, 2**31],
    "must be integers: 'float'": [1.0] * 300,
    "must be integers, not float64": np.ones(300),
    "must be integers, not torch.bfloat16": torch.ones(300, dtype=torch.bfloat16),
    "one dimension": torch.ones(1, 300, dtype=torch.int64),
    "not str": "Hello",
    "not set": {1, 2},
    "not NoneType": None,
    "more than the limit": np.zeros(2**22 + 1, np.uint8),
}
BAD_REGISTRATIONS = {
    r"no other axis is block_tokens=32": {"block_tokens": 32},
    r"axis 3 is not block_tokens=16": {"token_axis": 3},
    r"no axis 7": {"block_axis": 7},
    r"has 9 blocks": {"tensors": [torch.zeros(2, 8, 16, 4), torch.zeros(2, 9, 16, 4)]},
    r"one or more tensors": {"tensors": []},
    r"list of one or more": {"tensors": torch.zeros(2, 8, 16, 4)},
    r"not a torch tensor": {"tensors": [[1, 2]]},
    r"weights must not be empty": {"weights": ""},
    r"model must be a string": {"model": None},
    r"model is 2000 bytes": {"model": "m" * 2000},
    r"rank is 2": {"shard": (2, 2)},
    r"block_tokens is 0": {"block_tokens": 0},
    r"multiple of block_tokens": {"chunk_tokens": 100},
    r"exactly one layer group": {"groups": [kvmesh.Group("a", [0, 5])]},
    r"list of kvmesh.Group": {"groups": kvmesh.Group("a", [0])},
    r"more --host-memory": {"tensors": [np.zeros((2, 1, 16, 1 << 19), np.uint8)]},
}


@pytest.mark.parametrize("cause", BAD_IDS)
def test_bad_block_ids_are_named_and_damage_nothing(client, cause):
    pages, tokens, unstored = Pages(), prompt(512), prompt(512)
    cache = pages.register(client)
    pages.store(cache, tokens)
    before = [tensor.copy() for tensor in pages.tensors]
    with pytest.raises(kvmesh.InvalidRequest, match=cause):
        cache.store(unstored, BAD_IDS[cause])
    with cache.lookup(tokens) as hit, pytest.raises(kvmesh.InvalidRequest, match=cause):
        cache.retrieve(hit, BAD_IDS[cause])
    assert np.array_equal(before, pages.tensors)
    assert (pages.load(cache, unstored), pages.load(cache, tokens)) == (0, 512)


@pytest.mark.parametrize("cause", BAD_TOKENS)
def test_bad_tokens_are_named(client, cause):
    cache = Pages().register(client)
    for call in cache.lookup, lambda tokens: cache.store(tokens, IDS):
        with pytest.raises(kvmesh.InvalidRequest, match=cause):
            call(BAD_TOKENS[cause])


@pytest.mark.parametrize("cause", BAD_REGISTRATIONS)
def test_a_bad_registration_is_named(client, cause):
    good = {"tensors": [torch.zeros(2, 8, 16, 4)], "model": "m", "weights": "w", "block_tokens": 16, "block_axis": 1}
    with pytest.raises(kvmesh.InvalidRequest, match=cause):
        client.register(**good | BAD_REGISTRATIONS[cause])


BAD_CALLS = {
    "media must be a list": lambda cache: cache.lookup([1], media=None),
    "each of the media": lambda cache: cache.lookup([1], media=kvmesh.Media(0, "cat")),
    "list of kvmesh.Media": lambda cache: cache.lookup([1], media=[(0,)]),
    "hashes must be a list": lambda cache: cache.lookup(hashes=5),
    "each of the hashes": lambda cache: cache.lookup(hashes=[5]),
    "ttl is '1'": lambda cache: cache.publish([1], [0], ttl="1"),
    "nodes must be a list": lambda cache: cache.ticket([1], nodes="127.0.0.1:1"),
    "each of the nodes": lambda cache: cache.ticket([1], nodes=[None]),
    "id as text": lambda cache: cache.report_finished(5),
    "whole numbers": lambda cache: cache.report_allocation("a", [-1], 1),
    "adapters must be a dict": lambda cache: cache.update_engine(adapters=None),
    "the role is": lambda cache: cache.update_engine(role=[]),
    "layers must be a list": lambda _: kvmesh.Group("a", 3),
    "chunk_tokens is 2.5": lambda _: kvmesh.HashChain(2.5),
    "socket must be a path": lambda _: kvmesh.connect(5),
    "timeout is '1'": lambda _: kvmesh.connect("/tmp/kvmesh-none/node.sock", timeout="1"),
}


def test_an_argument_of_the_wrong_type_is_named(client):
    cache = Pages().register(client)
    for cause, call in BAD_CALLS.items():
        with pytest.raises(kvmesh.InvalidRequest, match=cause):
            call(cache)


@pytest.mark.parametrize("skip", [-16, 8, 1.5])
def test_skip_tokens_must_be_whole_blocks(client, skip):
    cache = Pages().register(client)
    with pytest.raises(kvmesh.InvalidRequest, match="skip_tokens is"):
        cache.retrieve(cache.lookup(prompt(512)), IDS, skip_tokens=skip)


def test_a_closed_client_or_cache_says_so_and_closes_twice(client):
    cache, other = Pages().register(client), Pages().register(client)
    for closing, what in (other, "cache"), (client, "client"):
        closing.close()
        closing.close()
        with pytest.raises(kvmesh.InvalidRequest, match=f"the {what} is closed"):
            (other if what == "cache" else cache).lookup(prompt(256))
    with pytest.raises(kvmesh.InvalidRequest, match="the client is closed"):
        Pages().register(client)


def test_no_node_is_an_error_that_says_what_to_do(tmp_path):
    with pytest.raises(kvmesh.Unavailable, match=r"no node answers at .*kvmesh node"):
        kvmesh.connect("/tmp/kvmesh-none/node.sock", timeout=0.3)
    with pytest.raises(kvmesh.InvalidRequest, match="too long"):
        kvmesh.connect(tmp_path / ("x" * 108))


def test_a_default_socket_that_another_user_makes_later_is_not_used(node, monkeypatch):
    monkeypatch.setattr(sockets, "_own_directory", lambda: node.socket.parent)
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    with pytest.raises(kvmesh.InvalidRequest, match="belongs to another user"):
        kvmesh.connect(node.socket)


def test_a_distant_release_is_refused_or_runs_uncached(node, monkeypatch):
    monkeypatch.setattr(limits, "PROTOCOL", 7)
    monkeypatch.setattr(limits, "OLDEST_PROTOCOL", 6)
    with pytest.raises(kvmesh.InvalidRequest, match="speaks protocol version 1 and this side speaks 7"):
        kvmesh.connect(node.socket)
    with kvmesh.connect(node.socket, required=False) as client:
        assert not client.wait_attached(20)
        pages = Pages()
        assert pages.store(pages.register(client), prompt(256)) == 0
