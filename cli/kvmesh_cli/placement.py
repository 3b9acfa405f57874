"""`kvmesh locate` and `route`: what the controller knows about a prefix."""

from typing import Annotated, Literal

import typer

from kvmesh_api.admin import Admin
from kvmesh_api.v1.controller_pb2 import Holding, RankedEngine
from kvmesh_api.v1.model_pb2 import DISK, HOST, Role
from kvmesh_cli.connection import admin_command, require_controller
from kvmesh_cli.flags import Json
from kvmesh_cli.output import label, show, table
from kvmesh_cli.prompts import Adapter, Model, Prompt, Salt


@admin_command
def locate(
    admin: Admin, model: Model, prompt: Prompt, salt: Salt = "", adapter: Adapter = "", as_json: Json = False
) -> None:
    """Show which nodes have a prefix's chunks."""
    require_controller(admin, "locate")
    response = admin.locate(model, prompt.read(model), salt=salt, adapter=adapter)
    header = ("node", "address", "weights", "shard", "group", "host chunks", "disk chunks", "leading tokens")
    show(response, as_json, table(header, map(_holding, response.holdings)) or ["No node has a chunk of this prefix."])


@admin_command
def route(
    admin: Admin,
    model: Model,
    prompt: Prompt,
    salt: Salt = "",
    role: Annotated[Literal["prefill", "decode"] | None, typer.Option(help="Only engines that can do this.")] = None,
    as_json: Json = False,
) -> None:
    """Rank the engines for a prompt, without sending it."""
    require_controller(admin, "route")
    response = admin.route(model, prompt.read(model), salt=salt, role=role)
    header = ("engine", "role", "node", "url", "requests", "host tokens", "disk tokens", "peer tokens", "cost")
    show(response, as_json, table(header, map(_ranked, response.engines)) or ["No engine serves this model."])


def _holding(holding: Holding) -> tuple[object, ...]:
    namespace, tiers = holding.description, holding.tiers
    model = namespace.model
    group = model.groups[namespace.group].name if namespace.group < len(model.groups) else ""
    shard = (model.weights, f"{namespace.rank}/{model.world}", group)
    leading_tokens = len(tiers.partition(b"\0")[0]) * model.chunk_tokens
    return holding.node, holding.address, *shard, tiers.count(HOST), tiers.count(DISK), leading_tokens


def _ranked(ranked: RankedEngine) -> tuple[object, ...]:
    engine = ranked.status.engine
    load = (ranked.status.requests, ranked.host_tokens, ranked.disk_tokens, ranked.peer_tokens)
    return engine.id, label(Role, engine.role), ranked.node, engine.url, *load, f"{ranked.cost:,.1f}"
