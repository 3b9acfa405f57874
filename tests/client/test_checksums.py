"""An operator's view of an engine's live KV."""

import numpy as np
import pytest

import kvmesh
from support.pages import Pages, prompt
from support.waiting import until

SHAPES = {"5-D": ((2, 40, 16, 3, 8), 1), "head-major": ((40, 3, 16, 8), 0), "MLA": ((40, 16, 24), 0)}


@pytest.fixture
def admin(node):
    with node.admin() as connected:
        yield connected


def engine(client, shape, block_axis, **options):
    tensors = {f"layer.{i}": np.random.default_rng(i).random(shape, np.float32) for i in range(2)}
    cache = client.register(tensors, model="sums", weights="w", block_tokens=16, block_axis=block_axis, **options)
    return tensors, cache


@pytest.mark.parametrize("layout", SHAPES)
def test_checksums_prove_that_what_was_loaded_is_what_was_stored(client, admin, layout):
    (tensors, cache), tokens = engine(client, *SHAPES[layout]), prompt(256)
    cache.store(tokens, range(16)).result()

    def sums(slots, **options):
        return admin.checksum(slots, engine=cache.engine.id, chunk_slots=100, **options)

    stored = sums("[0,255]").checksums
    assert len(set(stored)) == 3
    assert sums("[320,575]").checksums != stored
    with cache.lookup(tokens) as hit:
        cache.retrieve(hit, range(20, 36)).result()
    assert sums("[320,575]").checksums == stored

    token_axis = tensors["layer.1"].shape.index(16)
    np.moveaxis(tensors["layer.1"], (SHAPES[layout][1], token_axis), (0, 1))[26, 4] += 1  # The 101st slot.
    before, after = sums("[0,255]", per_layer=True).layers, sums("[320,575]", per_layer=True).layers
    same = {
        one.name: np.equal(one.checksums, other.checksums).tolist() for one, other in zip(before, after, strict=True)
    }
    assert same == {"layer.0": [True] * 3, "layer.1": [True, False, True]}


def test_slots_are_echoed_as_ranges_and_refused_with_the_valid_range(client, admin):
    name = engine(client, *SHAPES["MLA"])[1].engine.id
    assert admin.checksum("1,2,3,[9,12],17", engine=name).slots == "[1,3],[9,12],17"
    with pytest.raises(
        kvmesh.InvalidRequest, match=r"slots \[640,641\] are out of range; the valid range is \[0,639\]"
    ):
        admin.checksum("[639,641]", engine=name)
    with pytest.raises(kvmesh.NotFound, match=name):
        admin.checksum("1", engine="nobody")


def test_a_packed_layout_is_summed_in_whole_blocks(client, admin):
    name = engine(client, (40, 100), 0, token_axis=None)[1].engine.id
    assert len(admin.checksum("[16,47],[0,15]", engine=name, chunk_slots=16).checksums) == 3
    with pytest.raises(kvmesh.InvalidRequest, match="only whole blocks"):
        admin.checksum("[1,16]", engine=name)


def test_engine_info_lists_each_layer(client, admin):
    cache = engine(client, *SHAPES["MLA"], shard=(1, 2))[1]
    (shard,) = admin.engine_info(cache.engine.id).shards
    described = [(layer.name, tuple(layer.shape), layer.dtype, layer.device) for layer in shard.layers]
    assert (shard.rank, described) == (1, [(f"layer.{i}", (40, 16, 24), "float32", "cpu") for i in range(2)])


def test_slots_are_logged_only_while_the_switch_is_on(client, admin, node):
    cache, tokens = Pages().register(client, engine="line\nbreak"), prompt(256)
    assert not admin.record_slots().enabled
    cache.store(tokens, range(100, 116)).result()
    assert admin.record_slots(True).enabled and admin.record_slots().enabled
    with cache.lookup(tokens) as hit:
        cache.retrieve(hit, [7, *range(20, 35)]).result()
    admin.record_slots(False)
    until(lambda: r"retrieve by engine 'line\nbreak', shard 0: slots '[112,127],[320,559]'" in node.output())
    assert "1600" not in "".join(line.partition("slots")[2] for line in node.output().splitlines())
