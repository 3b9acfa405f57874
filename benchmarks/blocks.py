"""Shows that the block allocator's cost for each block does not grow with the pool."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.report import Figure, publish
from kvmesh.blocks import Allocator

BLOCK_TOKENS = 16
PROMPT_BLOCKS = 64
ROUNDS = 300


def prompt(number: int, blocks: int = PROMPT_BLOCKS) -> np.ndarray:
    return np.full(blocks * BLOCK_TOKENS - 1, number, np.uint32)


def full_allocator(blocks: int) -> Allocator:
    """Both devices are full of cached blocks, so that every new block is an eviction. Blocks are tiny, so that the
    bookkeeping is all that is timed."""
    gpu, cpu = ([np.ones((blocks, BLOCK_TOKENS), np.uint8)] for _ in range(2))
    allocator = Allocator(gpu, cpu, block_tokens=BLOCK_TOKENS)
    for number in range(blocks // 511 + 1):
        sequence = allocator.allocate(prompt(ROUNDS + number, 512))
        allocator.mark_computed(sequence)
        allocator.swap([sequence], "cpu")
        allocator.free(sequence)
    return allocator


def costs_us(allocator: Allocator) -> dict[str, float]:
    samples = defaultdict(list)

    def timed(name: str, blocks: int, call: Callable[..., Any], *arguments: Any) -> Any:
        started = time.perf_counter()
        result = call(*arguments)
        samples[name].append((time.perf_counter() - started) * 1e6 / blocks)
        return result

    for number in range(ROUNDS):
        first = timed("allocate, evicting", PROMPT_BLOCKS, allocator.allocate, prompt(number))
        timed("mark_computed", PROMPT_BLOCKS, allocator.mark_computed, first)
        second = timed("allocate, on a hit", PROMPT_BLOCKS, allocator.allocate, prompt(number))
        twin = timed("fork", PROMPT_BLOCKS, allocator.fork, first)
        timed("append, copying on write", 1, allocator.append, twin, [1])
        timed("drain_copies", 1, allocator.drain_copies)
        timed("cached_prefix", PROMPT_BLOCKS, allocator.cached_prefix, first.hashes)
        timed("common_prefix", PROMPT_BLOCKS, allocator.common_prefix, [first, twin])
        allocator.free(second, twin)
        timed("swap_cost", PROMPT_BLOCKS, allocator.swap_cost, [first], "cpu")
        timed("swap", PROMPT_BLOCKS, allocator.swap, [first], "cpu")
        timed("free", PROMPT_BLOCKS, allocator.free, first)
    return {name: float(np.median(times)) for name, times in samples.items()}


def main() -> None:
    small, large = costs_us(full_allocator(1000)), costs_us(full_allocator(1_000_000))
    # Work that grew with the pool would take a thousand times as long. What does grow is cache misses.
    figures = [
        Figure(f"{name}, 1,000,000 blocks", large[name], "us a block", "1,000 blocks", small[name], None, True)
        for name in small
    ]
    publish("blocks", figures)


if __name__ == "__main__":
    main()
