import hashlib
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.hashes import HashChain, Media, adopt_hashes, hash_tokens, split_hashes
from kvmesh_api.keys import namespace_digest, needed_chunks, placement_ids, placement_ids_of_keys
from kvmesh_api.v1.model_pb2 import LayerGroup, Model

TOKENS = list(range(1000, 1600))
MODEL = Model(name="m", weights="w", layout="l", chunk_tokens=256, world=2, groups=[LayerGroup(block_tokens=16)])


def test_a_hash_is_what_the_architecture_page_says():
    data = (
        struct.pack("<II", 2**31, 4) + b"acme" + struct.pack("<II", 2**31 + 1, 0) + struct.pack("<256I", *TOKENS[:256])
    )
    assert hash_tokens(TOKENS, 256, salt="acme").hashes[:16] == hashlib.sha256(data).digest()[:16]


def test_keys_never_change_since_disks_and_etcd_hold_them():
    prefix = hash_tokens(TOKENS, 256, salt="acme", adapter="a", media=[Media(300, "cat")])
    assert prefix.hashes.hex() == "c44b88d599a7c8b955338f781e703a07761d928b02cdbf887ea1b103a58c627f"
    assert prefix.tenant.hex() == "7588efb812b0b29a"
    assert namespace_digest(MODEL, 1, 0).hex() == "6606d2cba3fc36e98bffe0ab6d21639e"
    assert adopt_hashes(["ab"], 64).hashes.hex() == "a4ef331a46dbfc32ca8c0d8b8f8292c2"


def test_other_processes_get_the_same_hashes():
    code = f"from kvmesh_api.hashes import *; print(hash_tokens({TOKENS}, 256, salt='s').hashes.hex())"
    for seed in "1", "2":
        printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        assert printed.decode().strip() == hash_tokens(TOKENS, 256, salt="s").hashes.hex()


def test_every_container_of_tokens_gets_the_same_hashes():
    forms = [
        tuple(TOKENS),
        range(1000, 1600),
        np.array(TOKENS, np.int32),
        np.array(TOKENS, ">i8"),
        torch.tensor(TOKENS),
    ]
    forms += [np.repeat(TOKENS, 2)[::2], list(np.array(TOKENS))]
    assert {hash_tokens(form, 256) for form in forms} == {hash_tokens(TOKENS, 256)}


def test_a_chain_fed_in_pieces_agrees_at_every_chunk_size():
    media = [Media(256, "a"), Media(17, "b")]
    chain = HashChain(16, media=media)
    for start in range(0, 600, 7):
        chain = chain.copy().extend(TOKENS[start : start + 7])
    whole = hash_tokens(TOKENS, 256, media=media)
    assert split_hashes(chain.prefix().hashes)[15::16] == split_hashes(whole.hashes)
    assert chain.digest() == whole.digest


def test_media_change_only_the_chunks_from_theirs_on():
    plain, pictured = (split_hashes(hash_tokens(TOKENS, 256, media=m).hashes) for m in ([], [Media(256, "cat")]))
    assert plain[0] == pictured[0]
    assert plain[1] != pictured[1]


def test_one_field_cannot_pass_for_another():
    namings = [{}, {"salt": "ab"}, {"adapter": "ab"}, {"salt": "a", "adapter": "b"}, {"media": [Media(0, "ab")]}]
    assert len({hash_tokens(TOKENS, 256, **naming).hashes for naming in namings}) == len(namings)


def test_a_refusal_never_quotes_the_salt():
    with pytest.raises(InvalidRequest, match="salt is 1200 bytes") as refusal:
        hash_tokens(TOKENS, 256, salt="secret" * 200)
    assert "secret" not in str(refusal.value)


def test_placement_ids_are_the_same_from_keys_and_from_hashes():
    digest, hashes = namespace_digest(MODEL, 0, 0), hash_tokens(TOKENS, 256).hashes
    keys = b"".join(digest + one for one in split_hashes(hashes))
    assert placement_ids(digest, hashes).tolist() == placement_ids_of_keys(keys).tolist()


@pytest.mark.parametrize(
    ("group", "tokens", "needed"),
    [
        ({}, 1024, range(4)),
        ({}, 1025, range(5)),
        ({"state": True}, 1024, range(3, 4)),
        ({"state": True}, 1030, range(4, 5)),
        ({"window_tokens": 257}, 1024, range(3, 4)),
        ({"window_tokens": 258}, 1024, range(2, 4)),
        ({"window_tokens": 4096}, 512, range(2)),
    ],
)
def test_each_kind_of_group_needs_its_own_chunks(group, tokens, needed):
    assert needed_chunks(LayerGroup(block_tokens=16, **group), 256, tokens) == needed
