"""Whether time and memory grow in proportion: each input at one size, and at ten times that."""

import asyncio
import json
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import disk_reopen
from benchmarks.compare.kvmesh_driver import Engine, Node
from benchmarks.compare.system import until
from benchmarks.report import number, record, table
from benchmarks.sweep import SMALLEST
from benchmarks.workload import Pages, median_of, medians, memory_bytes, new_prompt, seconds
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.slots import format_slots, parse_slots
from kvmesh_api.v1.model_pb2 import HOST
from kvmesh_cli.local import LocalCluster
from kvmesh_cli.prompts import parse_tokens
from kvmesh_cli.replay.simulation import replay
from kvmesh_cli.replay.trace import read_trace
from kvmesh_controller.index.placement import Placement

SCALES = (1, 10)
Costs = Iterator[tuple[str, float, float | None]]
"""An input's name at scale 1, its seconds, and its bytes."""


def in_this_process(scale: int, directory: Path) -> Costs:
    slots, tokens = format_slots(np.arange(20_000 * scale) * 2), json.dumps(new_prompt(20_000 * scale))
    trace, rng = directory / "trace", np.random.default_rng(0)
    documents = rng.integers(200 * scale, size=1000 * scale).tolist()
    trace.write_text("\n".join(json.dumps({"hash_ids": [one] * 20}) for one in documents))
    batches = rng.integers(1 << 63, size=(100 * scale, 1000), dtype=np.uint64)

    def refuse() -> None:
        with suppress(InvalidRequest):
            parse_tokens(f"{tokens[:-1]}, x]", "the file")

    def place() -> None:
        placement = Placement()
        holders = [placement.add_holder() for _ in range(10)]
        for position, ids in enumerate(batches):
            placement.update(holders[position % 10], ids, np.full(len(ids), HOST, np.uint8))

    jobs: dict[str, Callable[[], object]] = {
        "A list of 20,000 slots": partial(parse_slots, slots),
        "A file of 20,000 tokens": partial(parse_tokens, tokens, "the file"),
        "The same, wrong at its end": refuse,
        "Reading and replaying 1,000 requests": lambda: replay(read_trace(trace, 512), 1000 * scale),
    }
    for name, job in jobs.items():
        duration_s = median_of(partial(seconds, job), 3)
        tracemalloc.start()
        job()
        yield name, duration_s, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    # The index lies in mappings of its own, which tracemalloc does not see. `benchmarks.controller` weighs it.
    yield "Journals of 100,000 placements", median_of(partial(seconds, place), 3), None


def through_nodes(scale: int, _: Path) -> Costs:
    def sample() -> dict[str, float]:
        prompt = new_prompt(pages.geometry.tokens)
        times = {"Store of 262,144 tokens": seconds(lambda: storer.store(prompt))}
        times["Their lookup and retrieve"] = seconds(lambda: load(storer, prompt))
        until(lambda: located(prompt), "the controller to hear of the store")
        times["The same, from a peer"] = seconds(lambda: load(loader, prompt))
        times["Deleting them"] = seconds(lambda: holder.admin.delete(SMALLEST.name, prompt))
        other.clear_memory()
        return times

    def load(engine: Engine, prompt: list[int]) -> None:
        with engine.cache.lookup(prompt) as hit:
            assert hit.tokens == len(prompt)
            engine.retrieve(hit)

    def located(prompt: list[int]) -> bool:
        return any(all(holding.tiers) for holding in admin.locate(SMALLEST.name, prompt).holdings)

    pages = Pages(replace(SMALLEST, tokens=scale << 18))
    with LocalCluster() as cluster, (controller := cluster.controller()).admin() as admin:
        holder, other = (Node(cluster, controllers=[controller], memory_bytes=256 << 20) for _ in range(2))
        with holder.engine(pages) as storer, other.engine(pages) as loader:
            holder.wait_connected()
            other.wait_connected()
            before_bytes = _peak_bytes(holder.pid)
            for name, duration_s in medians(sample, 3).items():
                yield name, duration_s, _peak_bytes(holder.pid) - before_bytes if name.startswith("Store") else None


def from_disk(scale: int, directory: Path) -> Costs:
    (directory := directory / "disk").mkdir()
    empty_s, empty_bytes = disk_reopen.start_on(directory, 0)
    asyncio.run(disk_reopen.fill(directory, 50_000 * scale))
    full_s, full_bytes = disk_reopen.start_on(directory, 50_000 * scale)
    yield "Reopening 50,000 disk records", full_s - empty_s, full_bytes - empty_bytes


def _peak_bytes(pid: int) -> int:
    return memory_bytes(pid, "VmHWM") - memory_bytes(pid, "RssShmem")


def main() -> None:
    costs, parts = [], (in_this_process, through_nodes, from_disk)
    for scale in SCALES:
        with tempfile.TemporaryDirectory() as name:
            costs.append([row for part in parts for row in part(scale, Path(name))])
    rows = []
    for (name, usual_s, usual_bytes), (_, large_s, large_bytes) in zip(*costs, strict=True):
        memory = ["", ""]
        if usual_bytes and large_bytes:
            memory = [f"{number(usual_bytes / 2**20)} MiB", f"{large_bytes / usual_bytes:.1f}x"]
        rows.append([name, f"{number(usual_s * 1e3)} ms", f"{large_s / usual_s:.1f}x", *memory])
    body = table(["", "Time", "At ten times the size", "Memory", "At ten times the size"], rows)
    print(body)
    record("growth", [body])


if __name__ == "__main__":
    main()
