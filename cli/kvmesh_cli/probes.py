"""`kvmesh probe`."""

from typing import Annotated, TypeAlias

import typer

from kvmesh_api.admin import Admin
from kvmesh_api.errors import NotFound
from kvmesh_api.limits import CHUNK_TOKENS, MAX_TOKENS
from kvmesh_api.sizes import format_size
from kvmesh_api.v1.admin_pb2 import ProbeResponse
from kvmesh_api.v1.model_pb2 import Tier
from kvmesh_cli.connection import admin_command
from kvmesh_cli.flags import Json
from kvmesh_cli.output import count, label, show

probe = typer.Typer(help="Store synthetic chunks on one node, and verify them on any.", rich_markup_mode=None)

Start: TypeAlias = Annotated[int, typer.Option(metavar="TOKEN", min=0, max=MAX_TOKENS, help="The first token.")]
End: TypeAlias = Annotated[int, typer.Option(metavar="TOKEN", min=0, max=MAX_TOKENS, help="The token after the last.")]
Seed: TypeAlias = Annotated[int, typer.Option(metavar="N", min=0, help="Probes with different seeds share nothing.")]


@probe.command()
@admin_command
def store(admin: Admin, start: Start = 0, end: End = 4096, seed: Seed = 0, as_json: Json = False) -> None:
    """Store the chunks within a range of tokens. Each is 256 tokens and 1 MiB."""
    _report("Stored", admin.store_probe(start, end, seed=seed), start, end, as_json)


@probe.command()
@admin_command
def retrieve(admin: Admin, start: Start = 0, end: End = 4096, seed: Seed = 0, as_json: Json = False) -> None:
    """Load and verify what `probe store` stored. It fails unless all of the range comes back."""
    _report("Verified", admin.retrieve_probe(start, end, seed=seed), start, end, as_json)


def _report(verb: str, response: ProbeResponse, start: int, end: int, as_json: bool) -> None:
    source = f" from {label(Tier, response.source)}" if response.source else ""
    amount = f"{count(response.tokens, 'token')} ({format_size(response.size_bytes)})"
    show(response, as_json, [f"{verb} {amount}{source} in {1e3 * response.seconds:.1f} ms."])
    expected = (end - end % CHUNK_TOKENS) - (start + -start % CHUNK_TOKENS)
    if response.tokens < expected:
        raise NotFound(f"only {response.tokens:,} of the range's {expected:,} tokens were {verb.lower()}")
