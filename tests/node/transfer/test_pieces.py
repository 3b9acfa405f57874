import itertools
import random

import numpy as np
import pytest

from kvmesh_api.errors import InvalidRequest
from kvmesh_node.transfer import pieces
from kvmesh_node.transfer.pieces import Span, pair


def scattered(rng, size):
    cuts = [0, *sorted(rng.sample(range(1, size), min(size - 1, rng.randrange(6)))), size]
    lengths = [stop - start for start, stop in itertools.pairwise(cuts)]
    return np.array(list(zip(rng.sample(range(1000, 100_000, 1000), len(lengths)), lengths, strict=True)))


def each_byte(extents):
    return [address + step for address, length in extents.tolist() for step in range(length)]


@pytest.mark.parametrize("seed", range(5))
def test_pieces_copy_each_byte_to_its_place_and_no_other(seed, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16)
    rng = random.Random(seed)
    for _ in range(100):
        size, before, after = rng.randint(1, 70), rng.randrange(30), rng.randrange(30)
        source, target = scattered(rng, size), scattered(rng, before + size + after)
        paired = pair(Span(source), Span(target), before)
        assert all((local[:, 1] == remote[:, 1]).all() and 0 < local[:, 1].sum() <= 16 for local, remote in paired)
        assert each_byte(np.concatenate([local for local, _ in paired])) == each_byte(source)
        assert each_byte(np.concatenate([remote for _, remote in paired])) == each_byte(target)[before : before + size]


@pytest.mark.parametrize(
    "words",
    [
        [],
        [4096],
        [4096, 199],
        [4096, 201],
        [4096, 300, 8192, -100],
        [4096, 200, 8192, 0],
        [0, 200],
        [4096, 1 << 56] * 256 + [4096, 200],  # 64-bit arithmetic would wrap around to 200
    ],
)
def test_extents_must_fit_the_chunks_exactly(words):
    with pytest.raises(InvalidRequest, match="extents"):
        Span.parse(np.array(words, "<i8").tobytes(), 2, 100)
