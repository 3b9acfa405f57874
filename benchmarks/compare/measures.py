"""The measurements, written once for all systems. Each gives figures by name."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.compare.system import Engine, Memory, Server, System, until
from benchmarks.workload import (
    CHUNK_TOKENS,
    GEOMETRIES,
    LOOKUP_TOKENS,
    TINY,
    Geometry,
    gbps,
    medians,
    memory_bytes,
    new_prompt,
    seconds,
)

Figures = dict[str, float]
# `kvmesh_cli.bench.limits.Limits`, which the peers' environments do not have.
MakeLimits = Callable[[int], Any] | None

_IDLE_S = 3.0
_RATE_S = 2.0
_RATE_BATCH = 256


class Measures:
    """With `limits`, the machine's limits are timed in the same rounds, since its speed drifts by the second."""

    def __init__(self, system: System, limits: MakeLimits) -> None:
        self._system = system
        self._limits = cache(limits) if limits else None
        self._memory = cache(system.memory)

    def memory(self) -> Figures:
        def sample(server: Server, engine: Engine) -> Figures:
            server.clear_memory()
            prompt = new_prompt(geometry.tokens)
            store_s = seconds(lambda: engine.store(prompt))
            limit = self._limit("memcpy", geometry, lambda limits: limits.memcpy_s())
            _wait_visible(engine, prompt)
            _, retrieve_s = _load(engine, prompt, self._memory(geometry))
            return limit | {
                f"store {geometry.name}": gbps(geometry.size_bytes, store_s),
                f"retrieve {geometry.name}": gbps(geometry.size_bytes, retrieve_s),
            }

        figures: Figures = {}
        with self._system.server() as server:
            for geometry in GEOMETRIES:
                with server.engine(self._memory(geometry)) as engine:
                    figures |= medians(partial(sample, server, engine), rounds=7)
        return figures

    def lookup(self) -> Figures:
        def sample(engine: Engine, tokens: list[int]) -> Figures:
            start = time.perf_counter()
            found, hit = engine.lookup(tokens)
            duration_s = time.perf_counter() - start
            engine.release(hit)
            _check_found(found, tokens)
            return {f"lookup {len(tokens)}": duration_s * 1e3}

        figures: Figures = {}
        with self._system.server() as server, server.engine(self._memory(TINY)) as engine:
            prompt = new_prompt(TINY.tokens)
            engine.store(prompt)
            _wait_visible(engine, prompt)
            for length in LOOKUP_TOKENS:
                figures |= medians(partial(sample, engine, prompt[:length]), rounds=200)
            durations_s: list[float] = []
            while sum(durations_s) < _RATE_S:
                durations_s.append(seconds(lambda: engine.look_up_many(prompt[: LOOKUP_TOKENS[0]], _RATE_BATCH)))
        return figures | {"lookups a second": _RATE_BATCH / statistics.mean(durations_s)}

    def disk(self) -> Figures:
        def sample(server: Server, engine: Engine, prompt: list[int], directory: Path) -> Figures:
            server.clear_memory()
            _drop_page_cache(directory)
            duration_s = sum(_load(engine, prompt, self._memory(geometry)))
            limit = self._limit("direct read", geometry, lambda limits: limits.direct_read_s(directory))
            return limit | {f"disk {geometry.name}": gbps(geometry.size_bytes, duration_s)}

        figures: Figures = {}
        # Beside the tables, since /tmp is often not a disk.
        with tempfile.TemporaryDirectory(dir="build") as name, self._system.server(Path(name) / "tier") as server:
            for geometry in GEOMETRIES:
                prompt = new_prompt(geometry.tokens)
                chunks = server.chunks_on_disk() + geometry.tokens // CHUNK_TOKENS
                with server.engine(self._memory(geometry)) as engine:
                    server.clear_memory()
                    engine.store(prompt)
                    until(lambda chunks=chunks: server.chunks_on_disk() == chunks, "chunks to reach the disk")
                    figures |= medians(partial(sample, server, engine, prompt, Path(name)), rounds=5)
        return figures

    def peer(self) -> Figures:
        def sample(server: Server, engine: Engine, prompt: list[int]) -> Figures:
            server.clear_memory()
            duration_s = sum(_load(engine, prompt, self._memory(geometry)))
            figures = {f"{transport} {geometry.name}": gbps(geometry.size_bytes, duration_s)}
            if transport == "tcp":
                figures |= self._limit("loopback", geometry, lambda limits: limits.loopback_s())
            return figures

        figures: Figures = {}
        for transport in self._system.transports:
            with self._system.pair(transport) as (holder, server):
                for geometry in GEOMETRIES:
                    memory, prompt = self._memory(geometry), new_prompt(geometry.tokens)
                    with holder.engine(memory) as storer, server.engine(memory) as engine:
                        holder.clear_memory()
                        storer.store(prompt)
                        _wait_visible(storer, prompt)
                        time.sleep(0.5)  # for the cluster to hear of it; a lookup would start to load
                        figures |= medians(partial(sample, server, engine, prompt), rounds=5)
        return figures

    def idle(self) -> Figures:
        with self._system.server() as server:
            figures = {"start": server.start_s} | _idle_cost(server, "alone")
        with self._system.pair("ucx") as (_, server):
            return figures | _idle_cost(server, "with a peer")

    def _limit(self, name: str, geometry: Geometry, time_s: Callable[[Any], float]) -> Figures:
        if not self._limits:
            return {}
        return {f"{name} {geometry.name}": gbps(geometry.size_bytes, time_s(self._limits(geometry.size_bytes)))}


def main(system: System, limits: MakeLimits = None) -> None:
    """A driver's entry point. Its arguments are a section, and the file to write that section's figures to."""
    section, output = sys.argv[1:]
    measure: Callable[[], Figures] = getattr(Measures(system, limits), section)
    Path(output).write_text(json.dumps(measure()))


def _load(engine: Engine, prompt: list[int], memory: Memory) -> tuple[float, float]:
    """The seconds to look up, and to retrieve into wiped memory, whose every byte is then checked."""
    memory.wipe()
    start = time.perf_counter()
    found, hit = engine.lookup(prompt)
    lookup_s = time.perf_counter() - start
    _check_found(found, prompt)
    retrieve_s = seconds(lambda: engine.retrieve(hit))
    engine.release(hit)
    memory.verify()
    return lookup_s, retrieve_s


def _check_found(found: int, prompt: list[int]) -> None:
    if found != len(prompt):
        raise AssertionError(f"a lookup found {found} of {len(prompt)} tokens")


def _wait_visible(engine: Engine, prompt: list[int]) -> None:
    def visible() -> bool:
        found, hit = engine.lookup(prompt)
        engine.release(hit)
        return found == len(prompt)

    until(visible, "a store to become visible")


def _drop_page_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _idle_cost(server: Server, when: str) -> Figures:
    def cpu_s() -> float:
        return time.clock_gettime(~server.pid << 3 | 2)  # Linux's id for a process's CPU clock

    time.sleep(1)
    before_s = cpu_s()
    time.sleep(_IDLE_S)
    percent = (cpu_s() - before_s) / _IDLE_S * 100
    # Shared memory, where the cache itself lies, is left out.
    resident_bytes = memory_bytes(server.pid, "RssAnon", "RssFile")
    return {f"cpu {when}": percent, f"memory {when}": resident_bytes / 2**20}
