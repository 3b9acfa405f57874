"""Hit rates of the default policy beside LRU's, and the cost of the bookkeeping at a million chunks.

Usage: python -m benchmarks.eviction [TRACE...]. With traces it reports on those; without, on generated traffic.
"""

import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from tests.support import traffic
from tests.support.tiers import cached, grown_tier, prompt, store

from benchmarks.report import Figure, publish, table
from kvmesh_cli.replay.simulation import replay
from kvmesh_cli.replay.trace import Request, keys_of, read_trace
from kvmesh_node.core.leases import Leases

PERCENTS = (1, 2.5, 5, 10, 20)
CHUNKS, PROMPT_CHUNKS = 1 << 20, 512


def hit_rates(name: str, requests: list[Request]) -> list[str]:
    distinct = len({key for request in requests for key in request.keys})
    cells = [name]
    for percent in PERCENTS:
        capacity = int(distinct * percent / 100)
        learned, lru = (replay(requests, capacity, policy=policy).hit_rate for policy in ("density", "lru"))
        cells.append(f"{learned:.3f} ({learned / lru:.3f}x)")
    return cells


def bookkeeping() -> list[Figure]:
    gc.disable()  # A node does not collect its long-lived objects either.
    process = psutil.Process()
    before = process.memory_info().rss
    tier = grown_tier(CHUNKS, "density")
    prompts = CHUNKS // PROMPT_CHUNKS
    for number in range(prompts):
        store(tier, prompt(number, PROMPT_CHUNKS))
    figures = [Figure("Memory for each chunk", (process.memory_info().rss - before) / CHUNKS, "bytes")]
    leases = Leases(tier, time.monotonic, tier.capacity_bytes)

    def measure(name: str, numbers: range, action: Callable[[list[bytes]], object], per: int = 1) -> None:
        inputs = [prompt(number, PROMPT_CHUNKS) for number in numbers]
        for keys in inputs:
            set(keys)  # A node has hashed them already.
        start = time.process_time()
        for keys in inputs:
            action(keys)
        each_us = (time.process_time() - start) / len(inputs) / per * 1e6
        figures.append(Figure(name, each_us, "us", lower_is_better=True))

    def lease(keys: list[bytes]) -> None:
        leases.grant(keys[0], cached(tier, keys), 60)

    def churn(keys: list[bytes]) -> None:
        store(tier, keys)

    measure("Note a lookup of 512 cached keys", range(0, prompts, 8), tier.looked_up)
    tier.looked_up(hot := prompt(0, PROMPT_CHUNKS))
    measure("Note the same request again", range(100), lambda _: (tier.looked_up(hot), tier.storing(hot)), per=2)
    measure("Evict, reserve and commit a chunk", range(prompts, prompts + 200), churn, PROMPT_CHUNKS)
    measure("Lease 512 chunks", range(prompts // 4, 3 * prompts // 4), lease)
    measure("The same churn, with half the tier leased", range(2 * prompts, 3 * prompts), churn, PROMPT_CHUNKS)
    return figures


def main() -> None:
    if paths := [Path(argument) for argument in sys.argv[1:]]:
        traces = ((path.name, read_trace(path, 512)) for path in paths)
    else:
        publish("eviction", bookkeeping())
        gc.enable()
        generated = {kind: traffic.generate(kind, 6000, seed=2) for kind in traffic.KINDS}
        traces = ((kind, [Request(None, keys_of(ids)) for ids in prompts]) for kind, prompts in generated.items())
    print("Hit rate (and ratio to LRU's), by capacity as a share of the distinct chunks\n")
    print(table(["Traffic", *(f"{percent}%" for percent in PERCENTS)], (hit_rates(*trace) for trace in traces)))


if __name__ == "__main__":
    main()
