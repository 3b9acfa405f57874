"""The one workload that every system is given. It needs only NumPy, so that it runs in the peers' environments too."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 16
CHUNK_TOKENS = 256
BLOCK_AXIS = 1
LOOKUP_TOKENS = (1024, 8192, 131072)

_seeds = itertools.count(1)


@dataclass(frozen=True)
class Geometry:
    """A model's 16-bit KV, and the length of the prompt that is moved."""

    name: str
    layers: int
    heads: int
    head_size: int
    tokens: int
    parts: int = 2  # K and V; MLA has one

    @property
    def run_bytes(self) -> int:
        return BLOCK_TOKENS * self.heads * self.head_size * 2

    @property
    def chunk_bytes(self) -> int:
        return self.layers * self.parts * self.run_bytes * CHUNK_TOKENS // BLOCK_TOKENS

    @property
    def size_bytes(self) -> int:
        return self.chunk_bytes * self.tokens // CHUNK_TOKENS

    def shape(self, blocks: int) -> tuple[int, ...]:
        return (self.parts, blocks, BLOCK_TOKENS, self.heads, self.head_size)


LLAMA_8B = Geometry("8B", layers=32, heads=8, head_size=128, tokens=8192)
SMOL_135M = Geometry("135M", layers=30, heads=3, head_size=64, tokens=4096)
GEOMETRIES = (LLAMA_8B, SMOL_135M)
# For lookups, whose cost does not depend on the size of a chunk.
TINY = Geometry("tiny", layers=1, heads=1, head_size=8, tokens=max(LOOKUP_TOKENS))


class Pages:
    """Paged KV of random bits. A prompt is stored from `sources` and loaded into `targets`, both shuffled."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        used = geometry.tokens // BLOCK_TOKENS
        rng = np.random.default_rng(0)
        # Block 0 is left out, because vLLM reserves it.
        first = rng.integers(-(1 << 15), 1 << 15, geometry.shape(2 * used + 1), np.int16)
        self.tensors = [first ^ np.int16(layer) for layer in range(geometry.layers)]
        block_ids = (rng.permutation(2 * used) + 1).tolist()
        self.sources: list[int] = block_ids[:used]
        self.targets: list[int] = block_ids[used:]

    def wipe(self, tokens: int | None = None) -> None:
        for tensor in self.tensors:
            tensor[:, self._leading(self.targets, tokens)] = 0

    def verify(self, tokens: int | None = None) -> None:
        sources, targets = self._leading(self.sources, tokens), self._leading(self.targets, tokens)
        for layer, tensor in enumerate(self.tensors):
            expected = tensor.take(sources, BLOCK_AXIS)
            if not expected[:, 0].any() or not np.array_equal(tensor.take(targets, BLOCK_AXIS), expected):
                raise AssertionError(f"layer {layer} holds the wrong bytes")

    def _leading(self, block_ids: list[int], tokens: int | None) -> NDArray[np.int64]:
        return np.array(block_ids[: (tokens or self.geometry.tokens) // BLOCK_TOKENS])


def new_prompt(tokens: int) -> list[int]:
    """A list, as engines hold them, that shares no prefix with an earlier one of this process."""
    prompt: list[int] = np.random.default_rng(next(_seeds)).integers(128_000, size=tokens).tolist()
    return prompt


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_of(sample: Callable[[], float], rounds: int = 5) -> float:
    """After one more round that is not counted, which warms pages and connections."""
    return statistics.median([sample() for _ in range(rounds + 1)][1:])


def medians(sample: Callable[[], dict[str, float]], rounds: int = 5) -> dict[str, float]:
    """Likewise, for several figures that are taken in each round."""
    samples = [sample() for _ in range(rounds + 1)][1:]
    return {name: statistics.median(each[name] for each in samples) for name in samples[0]}


def gbps(size_bytes: int, duration_s: float) -> float:
    return size_bytes / duration_s / 1e9


def memory_bytes(pid: int, *fields: str) -> int:
    """The sum of some sizes in a process's status, such as RssAnon."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(status[field].split()[0]) for field in fields) << 10
