import uuid

import numpy as np
import pytest

import kvmesh
from kvmesh.blocks import NULL_BLOCK, Allocator, OutOfBlocks


class Rig:
    """An allocator over pages in which each slot holds its token."""

    def __init__(self, blocks=64, client=None, model="", **options):
        self.pages = np.full((blocks, 4, 1), -1)
        self.allocator = Allocator([self.pages], [np.zeros_like(self.pages)], block_tokens=4, **options)
        if client:
            self.allocator.attach(client, model=model, weights="w", chunk_tokens=8)

    def compute(self, sequence):
        self.allocator.drain_copies()
        self.pages.flat[sequence.pending_slots()] = sequence.tokens[sequence.computed_tokens :]
        self.allocator.mark_computed(sequence)
        return sequence

    def run(self, tokens, **extras):
        return self.compute(self.allocator.allocate(tokens, **extras))

    def read(self, sequence):
        return self.pages[sequence.block_ids].ravel()[: sequence.computed_tokens].tolist()


@pytest.fixture
def rig_of(client):
    model = uuid.uuid4().hex
    return lambda **options: Rig(client=client, model=model, **options)


def test_a_block_is_reused_only_once_it_is_computed():
    rig = Rig()
    first, second = rig.allocator.allocate(range(9)), rig.allocator.allocate(range(9))
    assert second.computed_tokens == 0
    assert rig.allocator.common_prefix([first, second]) == []
    rig.compute(first), rig.compute(second)
    assert rig.allocator.common_prefix([first, second]) == first.block_ids[:2] == second.block_ids[:2]
    assert rig.allocator.allocate(range(9)).computed_tokens == 8
    assert rig.allocator.hit_rate == 8 / 27
    assert rig.allocator.allocate(range(8)).computed_tokens == 4


@pytest.mark.parametrize("extras", [{"salt": "a"}, {"adapter": "a"}, {"media": [kvmesh.Media(2, "a")]}])
def test_hashes_are_the_clients_and_cover_the_extras(extras):
    rig = Rig()
    rig.run(range(12))
    sequence = rig.allocator.allocate(range(1), **extras)
    for token in range(1, 13):
        rig.allocator.append(sequence, [token])
    assert sequence.prefix(8) == kvmesh.HashChain(8, **extras).extend(range(13)).prefix()
    assert rig.allocator.cached_prefix(sequence.hashes) == []


def test_the_oldest_block_is_evicted_first_and_of_equals_the_deepest():
    rig = Rig(blocks=7)
    old, short, long = rig.run([1] * 4), rig.run([2] * 8), rig.run([3] * 12)
    rig.allocator.free(old)
    rig.allocator.free(short, long)
    left = []
    for _ in range(4):
        rig.allocator.allocate([9])
        left.append([len(rig.allocator.cached_prefix(one.hashes)) for one in (old, short, long)])
    assert left == [[0, 2, 3], [0, 2, 2], [0, 1, 2], [0, 1, 1]]


def test_a_prefix_left_on_the_cpu_is_still_a_hit():
    rig = Rig(blocks=4)
    sequence = rig.run(range(9))
    rig.allocator.swap([sequence], "cpu")
    rig.allocator.free(sequence, rig.run([7] * 12))
    assert rig.allocator.cached_prefix(sequence.hashes) == []
    assert rig.read(rig.allocator.allocate(range(9))) == list(range(8))


def test_a_window_keeps_a_long_sequence_in_a_few_blocks():
    rig = Rig(blocks=4, window_tokens=6)
    sequence = rig.allocator.allocate()
    for token in range(100):
        rig.allocator.append(sequence, [token])
        rig.compute(sequence)
    assert sequence.block_ids[:23] == [NULL_BLOCK] * 23
    assert rig.allocator.allocate(range(101)).block_ids[:25] == sequence.block_ids


def test_mistakes_are_named_and_change_nothing():
    rig = Rig(blocks=8)
    allocator = rig.allocator
    sequence, freed, swapped = rig.run(range(3)), rig.run([5]), rig.run([6])
    allocator.free(freed)
    allocator.swap([swapped], "cpu")
    twin = allocator.fork(sequence)
    allocator.append(twin, [3])
    for call, reason in [
        (lambda: allocator.append(sequence, [1, -1]), "negative"),
        (lambda: allocator.allocate([0.5]), "integers"),
        (lambda: allocator.allocate([1], ticket="t"), "attach"),
        (lambda: allocator.free(sequence, freed), "freed"),
        (lambda: allocator.free(sequence, sequence), "twice"),
        (lambda: allocator.fork(Rig().run([1])), "not a sequence of this"),
        (lambda: allocator.append(swapped, [1]), "must be on the gpu"),
        (lambda: allocator.swap([sequence], "disk"), "'gpu' or 'cpu'"),
        (lambda: allocator.mark_computed(sequence, 4), "has 3"),
        (lambda: allocator.mark_computed(twin), "drain_copies"),
        (lambda: Allocator([rig.pages], block_tokens=0), "positive"),
        (lambda: Allocator([rig.pages], [np.zeros((8, 5))], block_tokens=4), "do not fit"),
    ]:
        with pytest.raises(kvmesh.InvalidRequest, match=reason):
            call()
    with pytest.raises(OutOfBlocks, match="6 gpu blocks are needed, and 5 of 7"):
        allocator.allocate([9] * 24)
    assert (rig.read(sequence), len(sequence), allocator.free_blocks()) == ([0, 1, 2], 3, 5)


def test_what_one_allocator_computes_another_loads(rig_of):
    first, second = rig_of(), rig_of()
    sequence = first.run(range(10), salt="acme")
    for token in range(10, 35):
        first.allocator.append(sequence, [token])
        first.compute(sequence)
    first.allocator.flush()

    second.run(range(5), salt="acme")
    assert second.read(second.allocator.allocate(range(35), salt="acme")) == list(range(32))
    assert second.allocator.allocate(range(35)).computed_tokens == 0
    assert rig_of().allocator.allocate(range(32), salt="acme").computed_tokens == 24


def test_a_block_is_not_reused_while_it_is_being_stored(rig_of):
    small, other = rig_of(blocks=5), rig_of()
    prompts = [[start + token for token in range(16)] for start in range(0, 2000, 100)]
    for prompt in prompts:
        small.allocator.free(small.run(prompt))
    small.allocator.flush()
    assert small.allocator.free_blocks() == 4
    for prompt in prompts:
        sequence = other.allocator.allocate([*prompt, 0])
        assert other.read(sequence) == prompt
        other.allocator.free(sequence)


def test_a_window_loads_only_its_own_blocks(rig_of):
    first, second = rig_of(window_tokens=6), rig_of(window_tokens=6)
    first.run(range(33))
    first.allocator.flush()
    sequence = second.allocator.allocate(range(33))
    assert second.read(sequence) == [-1] * 24 + list(range(24, 32))
    assert second.allocator.cached_prefix(sequence.hashes[:6]) == []


@pytest.mark.parametrize("window_tokens", [None, 6])
def test_a_ticket_brings_the_last_partial_block(rig_of, window_tokens):
    prefill, decode = rig_of(window_tokens=window_tokens), rig_of(window_tokens=window_tokens)
    sequence = prefill.run(range(27))
    ticket = prefill.allocator.publish(sequence)
    prefill.allocator.free(sequence)
    with pytest.raises(kvmesh.InvalidRequest):
        decode.allocator.allocate(range(1, 28), ticket=ticket.result())
    assert decode.allocator.free_blocks() == decode.allocator.total_blocks()
    pulled = decode.read(decode.allocator.allocate(range(27), ticket=ticket.result()))
    assert pulled == ([-1] * 16 if window_tokens else list(range(16))) + list(range(16, 27))


def test_without_a_node_the_allocator_works_alone(tmp_path):
    with kvmesh.connect(tmp_path / "absent.sock", required=False) as client:
        rig = Rig(client=client, model="alone")
        sequence = rig.run(range(20))
        assert rig.allocator.publish(sequence).result() is None
        rig.allocator.free(sequence)
        assert rig.read(rig.allocator.allocate(range(20))) == list(range(16))
