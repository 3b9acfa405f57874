"""Random operations on an allocator, checked after each step against what its sequences' tokens alone imply."""

import random
import zlib
from collections import Counter
from functools import partial

import numpy as np
import pytest

from kvmesh.blocks import NULL_BLOCK, Allocator, OutOfBlocks
from kvmesh_api.errors import InvalidRequest

BLOCK = 2


def kv(salt, prefix):
    return zlib.crc32(repr((salt, prefix)).encode())


class Engine:
    def __init__(self, window, blocks):
        self.pages = {"gpu": np.full((blocks, BLOCK), -1), "cpu": np.full((9, BLOCK), -1)}
        self.allocator = Allocator([self.pages["gpu"]], [self.pages["cpu"]], block_tokens=BLOCK, window_tokens=window)
        self.window = window or 1 << 30
        self.texts = {}  # sequence: (salt, tokens)
        self.awaiting = {}  # sequence: the block that its pending copy reads

    def pick(self, number, device=None):
        found = [sequence for sequence in self.texts if device in (None, sequence.device)]
        return found[number % len(found)]

    def on(self, device):
        return any(sequence.device == device for sequence in self.texts)

    def snapshot(self):
        pools = [
            (pool.references[:], dict(pool.cached), pool._empty[:], list(pool._idle), dict(pool._pins))
            for pool in self.allocator._pools.values()
        ]
        tables = [(one.block_ids[:], len(one), one.hashes[:], one.device) for one in self.texts]
        return pools, tables, [pages.tobytes() for pages in self.pages.values()], self.allocator.hit_rate

    def attempt(self, call, *arguments, **options):
        before = self.snapshot()
        try:
            return True, call(*arguments, **options)
        except OutOfBlocks:
            assert self.snapshot() == before
            return False, None

    def note_copy(self, sequence, source):
        at = sequence.computed_tokens // BLOCK
        if sequence.computed_tokens % BLOCK and sequence.block_ids[at] != source[at]:
            self.awaiting[sequence] = source[at]

    def allocate(self, prompt, salt):
        free = self.allocator.free_blocks()
        done, sequence = self.attempt(self.allocator.allocate, prompt, salt=salt)
        assert done or free < -(-len(prompt) // BLOCK)
        if not done:
            return
        assert sequence.computed_tokens < max(len(prompt), 1)
        for other, (other_salt, text) in self.texts.items():
            if other_salt == salt and not other.null_blocks:
                same = min(other.computed_tokens, len(prompt) - 1) // BLOCK * BLOCK
                assert text[:same] != prompt[:same] or sequence.computed_tokens >= same
        self.texts[sequence] = (salt, prompt)

    def append(self, number, more):
        sequence = self.pick(number, "gpu")
        table = sequence.block_ids[:]
        if self.attempt(self.allocator.append, sequence, more)[0]:
            salt, text = self.texts[sequence]
            self.texts[sequence] = (salt, text + more)
            self.note_copy(sequence, table)

    def fork(self, number):
        parent = self.pick(number, "gpu")
        done, twin = self.attempt(self.allocator.fork, parent)
        if parent.computed_tokens == len(parent):
            assert twin.block_ids == parent.block_ids
        if done:
            self.texts[twin] = self.texts[parent]
            self.note_copy(twin, parent.block_ids)
            if parent in self.awaiting:
                self.awaiting[twin] = self.awaiting[parent]

    def compute(self, number, count):
        expected = {(source, one.block_ids[one.computed_tokens // BLOCK]) for one, source in self.awaiting.items()}
        assert set(self.allocator.drain_copies()) == expected
        self.awaiting.clear()
        sequence = self.pick(number, "gpu")
        (salt, text), end = self.texts[sequence], sequence.computed_tokens
        for slot in sequence.pending_slots()[:count]:
            end += 1
            self.pages["gpu"].flat[slot] = kv(salt, text[:end])
        self.allocator.mark_computed(sequence, end)

    def swap(self, numbers):
        source = self.pick(numbers[0]).device
        target = "cpu" if source == "gpu" else "gpu"
        group = list(dict.fromkeys(self.pick(number, source) for number in numbers))
        tables = [sequence.block_ids[:] for sequence in group]
        cost, free = self.allocator.swap_cost(group, target), self.allocator.free_blocks(target)
        done, mapping = self.attempt(self.allocator.swap, group, target)
        assert done == (cost <= free)
        if done:
            assert self.allocator.free_blocks(target) == free - cost
            assert len(set(mapping.values())) == len(mapping)
            for sequence, table in zip(group, tables, strict=True):
                assert sequence.block_ids == [block and mapping[block] for block in table]
                self.awaiting.pop(sequence, None)

    def free(self, number):
        sequence = self.pick(number)
        self.allocator.free(sequence)
        del self.texts[sequence]
        self.awaiting.pop(sequence, None)

    def reset(self):
        if self.texts:
            with pytest.raises(InvalidRequest, match="still use"):
                self.allocator.reset()
        else:
            self.allocator.reset()
            assert not any(pool.cached for pool in self.allocator._pools.values())

    def computed_tokens_in_the_window_have_their_kv(self):
        assert (self.pages["gpu"][NULL_BLOCK] == -1).all()
        for sequence, (salt, text) in self.texts.items():
            table, computed = sequence.block_ids[:], sequence.computed_tokens
            assert list(sequence.tokens) == text
            assert len(table) == -(-len(text) // BLOCK)
            if sequence in self.awaiting:
                table[computed // BLOCK] = self.awaiting[sequence]
            first = max(computed - self.window + 1, 0)
            assert table.count(NULL_BLOCK) == first // BLOCK
            for at in range(first, computed):
                assert self.pages[sequence.device][table[at // BLOCK], at % BLOCK] == kv(salt, text[: at + 1])

    def references_are_counted_and_equal_blocks_are_shared(self):
        for device, pool in self.allocator._pools.items():
            here = [sequence for sequence in self.texts if sequence.device == device]
            held = Counter(block for sequence in here for block in sequence.block_ids if block != NULL_BLOCK)
            assert pool.references == [held[block] for block in range(len(self.pages[device]))]
            pinned = set(self.awaiting.values()) if device == "gpu" else set()
            assert self.allocator.free_blocks(device) == self.allocator.total_blocks(device) - len({*held, *pinned})
            by_text = {}
            for sequence in here:
                salt, text = self.texts[sequence]
                assert all(held[slot // BLOCK] == 1 for slot in sequence.pending_slots())
                for at in range(sequence.null_blocks, sequence.computed_tokens // BLOCK):
                    block = sequence.block_ids[at]
                    assert by_text.setdefault((salt, *text[: (at + 1) * BLOCK]), block) == block


@pytest.mark.parametrize("blocks", [7, 12, 24])
@pytest.mark.parametrize("window", [None, 1, 4])
def test_random_operations_keep_contents_and_counts_right(window, blocks):
    draw, engine = random.Random(f"{window} {blocks}"), Engine(window, blocks)

    def tokens(most):
        return draw.choices([0, 1], [5, 1], k=draw.randint(0, most))  # so that prefixes collide

    for _ in range(2500):
        number, on_gpu, alive = draw.randrange(100), engine.on("gpu"), len(engine.texts)
        weights, actions = zip(
            (2, lambda: engine.allocate(tokens(9), draw.choice(["", "", "acme"]))),
            (4 * on_gpu, partial(engine.append, number, tokens(3))),
            (3 * on_gpu, partial(engine.fork, number)),
            (3 * on_gpu, partial(engine.compute, number, draw.choice([1, 3, 99, 99]))),
            (2 * bool(alive), lambda: engine.swap(draw.choices(range(100), k=draw.randint(1, 3)))),
            (alive, partial(engine.free, number)),
            (0.1, engine.reset),
            strict=True,
        )
        draw.choices(actions, weights)[0]()
        engine.computed_tokens_in_the_window_have_their_kv()
        engine.references_are_counted_and_equal_blocks_are_shared()
