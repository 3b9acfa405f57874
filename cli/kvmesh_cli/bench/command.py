"""Chooses what to measure, and prints it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.sizes import format_size, parse_size
from kvmesh_cli.bench import tiers
from kvmesh_cli.bench.engine import CHUNK_BYTES, Engine
from kvmesh_cli.flags import Json, checked, named_path
from kvmesh_cli.output import print_json, say, table
from kvmesh_ops.memory_limit import memory_limit

# The engine's pages, and two nodes with room for twice as much each.
_COPIES_IN_MEMORY = 6


def bench(
    size: Annotated[
        int, typer.Option(metavar="SIZE", parser=checked(parse_size), show_default="512MiB", help="The KV to move.")
    ] = 512 << 20,
    disk: Annotated[
        Path | None, typer.Option(metavar="DIR", parser=named_path, help="Measure the drive under DIR too.")
    ] = None,
    peer: Annotated[bool, typer.Option(help="Measure a transfer between two nodes, over loopback.")] = True,
    gpu: Annotated[bool, typer.Option("--gpu", help="Keep the pages on a GPU, and measure the GPU tier.")] = False,
    as_json: Json = False,
) -> None:
    """Measure this machine's tiers against the hardware's limits.

    It starts nodes of its own, so it evicts nothing from a running cache. Loads include their lookup.
    """
    most_bytes = memory_limit()[0] // _COPIES_IN_MEMORY
    if not CHUNK_BYTES <= size <= most_bytes:
        bounds = f"{format_size(CHUNK_BYTES)} to {format_size(most_bytes)}"
        raise InvalidRequest(f"--size is {format_size(size)}; on this machine give {bounds}")
    if disk and not disk.is_dir():
        raise InvalidRequest(f"--disk {str(disk)!r} is not a directory; name one on the drive to measure")
    engine = Engine(size // CHUNK_BYTES, "cuda" if gpu else "cpu")
    results = [_result(each, engine.size_bytes) for each in _measure(engine, disk, peer, gpu)]
    if as_json:
        return print_json({"size_bytes": engine.size_bytes, "results": results})
    rows = [
        (
            each["path"],
            f"{each['gb_per_s']:.2f}",
            each["limit"],
            f"{each['limit_gb_per_s']:.2f}",
            f"{each['share']:.0%}",
        )
        for each in results
    ]
    say(*table(("path", "GB/s", "limit", "LIMIT GB/s", "share"), rows), "")
    say(f"{format_size(engine.size_bytes)} of KV in an 8B model's shape; the best of several rounds; bytes verified.")
    if not disk:
        say("Add --disk DIR to measure a drive.")


def _measure(engine: Engine, disk: Path | None, peer: bool, gpu: bool) -> Iterator[tiers.Measurement]:
    yield from tiers.gpu_tier(engine) if gpu else ()
    yield from tiers.host_tier(engine, gpu)
    yield from tiers.disk_tier(engine, disk) if disk else ()
    yield from tiers.peer_tier(engine) if peer else ()


def _result(measurement: tiers.Measurement, size_bytes: int) -> dict[str, Any]:
    return {
        "path": measurement.path,
        "gb_per_s": size_bytes / measurement.seconds / 1e9,
        "limit": measurement.limit,
        "limit_gb_per_s": size_bytes / measurement.limit_seconds / 1e9,
        "share": measurement.limit_seconds / measurement.seconds,
    }
