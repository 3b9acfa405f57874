"""`kvmesh status`."""

import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Annotated

import typer

from kvmesh_api.admin import Admin
from kvmesh_api.errors import NotFound, Unavailable
from kvmesh_api.sizes import format_size
from kvmesh_api.v1.admin_pb2 import NodeStatus, StatusResponse, TierStatus
from kvmesh_api.v1.model_pb2 import Role, Tier
from kvmesh_cli.connection import Nodes, admin_command, chosen_nodes
from kvmesh_cli.flags import Json
from kvmesh_cli.output import count, fail_for, label, plain, print_json, say, show, table

_BAR_CELLS = 10


@admin_command
def status(
    admin: Admin,
    node: Nodes = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep showing it, until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(metavar="SECONDS", min=0.05, max=3600, help="For --watch.")] = 2,
    as_json: Json = False,
) -> None:
    """Show tiers, models, engines, peers, leases and holds."""
    nodes = chosen_nodes(admin, node)
    while watch:
        _refresh(admin, nodes, as_json)
        time.sleep(interval)
    response = admin.status(nodes=nodes)
    show(response, as_json, describe(response))
    fail_for("node", ((each.name, each.error) for each in response.nodes))


def describe(response: StatusResponse) -> list[str]:
    answered = [node for node in response.nodes if not node.error]
    silent = table(("silent node", "error"), [(node.name, node.error) for node in response.nodes if node.error])
    tables = (part(answered) for part in (_nodes, _tiers, _models, _engines, _peers))
    return [line for section in (_controller(response), *tables, silent) if section for line in ("", *section)][1:]


def _refresh(admin: Admin, nodes: list[str], as_json: bool) -> None:
    """One frame. A server that is restarting is what a watcher wants to see, so that does not end the command."""
    try:
        response = admin.status(nodes=nodes)
        lines, fields = describe(response), plain(response)
    except (Unavailable, NotFound) as error:
        lines, fields = [f"error: {error}"], {"error": str(error)}
    if as_json:
        return print_json(fields)
    if sys.stdout.isatty():
        sys.stdout.write("\x1b[H\x1b[J")  # Home, and clear.
    say(time.strftime("%X"), *lines, "")


def _controller(response: StatusResponse) -> list[str]:
    if not response.HasField("controller"):
        return []
    controller = response.controller
    store = controller.store + ("" if controller.store_reachable else " (UNREACHABLE)")
    return [f"Controller: {count(controller.nodes, 'node')}, {count(controller.placements, 'placement')} in {store}"]


def _nodes(nodes: Sequence[NodeStatus]) -> list[str]:
    header = ["node", "address", "transport", "controller", "version", "up"]
    header += ["clients", "hit rate", "leases", "holds", "pinned", "dropped"]
    return table(header, map(_node, nodes))


def _node(node: NodeStatus) -> Iterator[object]:
    yield from (node.name, node.address, node.transport, node.controller, node.version)
    yield str(timedelta(seconds=int(node.uptime_seconds))).replace(" days, ", "d ").replace(" day, ", "d ")
    yield node.clients
    yield f"{node.hit_tokens / node.asked_tokens:.1%}" if node.asked_tokens else ""
    yield from (node.leases, node.holds, format_size(node.pinned_bytes), node.dropped_stores)


def _tiers(nodes: Sequence[NodeStatus]) -> list[str]:
    rows = [(node.name, *_tier(tier)) for node in nodes for tier in node.tiers]
    return table(("node", "tier", "chunks", "cached", "capacity", "full", "notes"), rows)


def _tier(tier: TierStatus) -> tuple[object, ...]:
    share = min(1, tier.cached_bytes / max(1, tier.capacity_bytes))
    fullness = f"{'#' * round(share * _BAR_CELLS):.<{_BAR_CELLS}} {share:4.0%}"
    unusual = {"writing": tier.writing_bytes, "doomed": tier.doomed_bytes, "quarantined": tier.quarantined_bytes}
    unusual["not ready"] = max(0, tier.capacity_bytes - tier.ready_bytes)
    notes = [tier.error, tier.device, *(f"{format_size(size)} {state}" for state, size in unusual.items() if size)]
    sizes = format_size(tier.cached_bytes), format_size(tier.capacity_bytes)
    return label(Tier, tier.tier), tier.chunks, *sizes, fullness, "; ".join(filter(None, notes))


def _models(nodes: Sequence[NodeStatus]) -> list[str]:
    rows = [
        (
            *(node.name, each.model.name, each.model.weights[:16], each.model.dtype),
            *(each.model.world, each.model.chunk_tokens, each.host_chunks, format_size(each.host_bytes)),
        )
        for node in nodes
        for each in node.models
    ]
    return table(("node", "model", "weights", "dtype", "shards", "chunk tokens", "host chunks", "host size"), rows)


def _engines(nodes: Sequence[NodeStatus]) -> list[str]:
    rows = [
        (
            *(node.name, each.engine.id, label(Role, each.engine.role), each.model.name),
            ",".join(map(str, each.ranks)),
            each.requests,
            f"{each.used_blocks:,} of {each.engine.total_blocks:,}" if each.engine.total_blocks else "",
            each.engine.url,
        )
        for node in nodes
        for each in node.engines
    ]
    return table(("node", "engine", "role", "model", "ranks", "requests", "blocks", "url"), rows)


def _peers(nodes: Sequence[NodeStatus]) -> list[str]:
    rows = [
        (
            node.name,
            peer.name,
            peer.address,
            peer.transport,
            peer.healthy,
            peer.linked,
            format_size(peer.received_bytes),
        )
        for node in nodes
        for peer in node.peers
    ]
    return table(("node", "peer", "address", "transport", "healthy", "linked", "received"), rows)
