"""`kvmesh link`."""

from typing import Annotated, TypeAlias

import typer

from kvmesh_api.addresses import parse_addresses
from kvmesh_api.admin import Admin
from kvmesh_api.sizes import format_size
from kvmesh_api.v1.admin_pb2 import LinkResponse, LinkResult
from kvmesh_cli.connection import admin_command
from kvmesh_cli.flags import Json
from kvmesh_cli.output import fail_for, show, table

link = typer.Typer(help="Connect a node to peers ahead of traffic, and test the links.", rich_markup_mode=None)

Peers: TypeAlias = Annotated[list[str], typer.Argument(metavar="HOST:PORT...", help="The peers' addresses.")]
Wait: TypeAlias = Annotated[float, typer.Option(metavar="SECONDS", min=0.001, help="How long the node waits.")]


@link.command()
@admin_command
def connect(admin: Admin, peers: Peers, wait: Wait = 5, as_json: Json = False) -> None:
    """Open the path to each peer."""
    _report(admin.link(parse_addresses(",".join(peers)), timeout=wait), as_json)


@link.command()
@admin_command
def check(admin: Admin, peers: Peers, wait: Wait = 5, as_json: Json = False) -> None:
    """Send each peer a real chunk."""
    _report(admin.check_link(parse_addresses(",".join(peers)), timeout=wait), as_json)


@link.command()
@admin_command
def disconnect(
    admin: Admin,
    peers: Peers,
    wait: Wait = 5,
    force: Annotated[bool, typer.Option("--force", help="End transfers instead of waiting for them.")] = False,
    as_json: Json = False,
) -> None:
    """Close each link, after its transfers. It opens again on first use."""
    _report(admin.unlink(parse_addresses(",".join(peers)), timeout=wait, force=force), as_json)


def _report(response: LinkResponse, as_json: bool) -> None:
    show(response, as_json, table(("peer", "transport", "sent", "time", "result"), map(_row, response.peers)))
    fail_for("peer", ((result.peer, result.error) for result in response.peers))


def _row(result: LinkResult) -> tuple[object, ...]:
    sent = format_size(result.size_bytes) if result.size_bytes else ""
    return result.peer, result.transport, sent, f"{1e3 * result.seconds:.1f} ms", result.error or "ok"
