"""`kvmesh replay`: what a cache of a given size would have done with a trace."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import MAX_TOKENS
from kvmesh_cli.flags import Json

MAX_CAPACITY_CHUNKS = 1 << 40
MAX_NODES = 4096

_DEFAULT_PERCENTS = (1, 2, 5, 10, 20, 50)


def command(
    trace: Annotated[Path, typer.Argument(help='JSON lines, each with "hash_ids": one id for each chunk.')],
    capacity_chunks: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N",
            help="Chunks in all nodes together. Repeat it, or give N,N,... for a plot. "
            "By default, 1% to 50% of the trace's distinct chunks.",
        ),
    ] = None,
    nodes: Annotated[int, typer.Option(min=1, max=MAX_NODES, metavar="N", help="Route over this many nodes.")] = 1,
    policy: Annotated[Literal["density", "lru"], typer.Option(help="The eviction policy.")] = "density",
    routing: Annotated[
        Literal["prefix", "round-robin"], typer.Option(help="The controller's routing, or a baseline.")
    ] = "prefix",
    chunk_tokens: Annotated[
        int, typer.Option(min=1, max=MAX_TOKENS, metavar="N", help="The tokens that one id stands for.")
    ] = 512,
    as_json: Json = False,
) -> None:
    """Run a trace through the real eviction and routing code, to size a cache."""
    from kvmesh_cli.replay.plot import plot
    from kvmesh_cli.replay.simulation import replay
    from kvmesh_cli.replay.trace import read_trace

    capacities = {_capacity(text, nodes) for given in capacity_chunks or () for text in _split(given)}
    requests = read_trace(trace, chunk_tokens)
    asked = sum(len(request.keys) for request in requests)
    distinct = len({key for request in requests for key in request.keys})
    unlimited = (asked - distinct) / max(asked, 1)
    round_robin = routing == "round-robin"
    outcomes = [
        replay(requests, capacity, policy=policy, nodes=nodes, round_robin=round_robin, chunk_tokens=chunk_tokens)
        for capacity in sorted(capacities or {max(nodes, distinct * percent // 100) for percent in _DEFAULT_PERCENTS})
    ]
    if as_json:
        facts: dict[str, object] = {"policy": policy, "nodes": nodes, "routing": routing, "requests": len(requests)}
        facts |= {"asked_chunks": asked, "distinct_chunks": distinct, "unlimited_hit_rate": unlimited}
        results = [dataclasses.asdict(outcome) | facts for outcome in outcomes]
        print(json.dumps(results[0] if len(capacities) == 1 else results, indent=2))
    else:
        cluster = f", {nodes} nodes, {routing} routing" if nodes > 1 else ""
        print(f"{len(requests):,} requests for {asked:,} chunks, {distinct:,} distinct; {policy} policy{cluster}\n")
        plot(outcomes, unlimited)


def _split(given: str) -> list[str]:
    if re.fullmatch(r"\d\d?(,\d{3})+|\d{3}(,\d{3})*,0\d\d(,\d{3})*", given):
        raise InvalidRequest(
            f"--capacity-chunks {given} could be one number or several; leave out the commas, or repeat the flag"
        )
    return [part.strip() for part in given.split(",")]


def _capacity(text: str, nodes: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and nodes <= int(text) <= MAX_CAPACITY_CHUNKS):
        raise InvalidRequest(f"--capacity-chunks is {text!r}; give whole numbers from {nodes} to 2**40")
    return int(text)
