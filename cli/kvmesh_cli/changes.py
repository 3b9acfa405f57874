"""`kvmesh clear`, `delete`, `pin` and `unpin`."""

from typing import Annotated, TypeAlias

import typer

from kvmesh_api.admin import Admin
from kvmesh_api.errors import InvalidRequest, NotFound
from kvmesh_api.v1.admin_pb2 import ChangeResponse
from kvmesh_cli.connection import Nodes, admin_command, chosen_nodes, require_controller
from kvmesh_cli.flags import Json
from kvmesh_cli.output import count, fail_for_nodes, node_table, show
from kvmesh_cli.prompts import Adapter, Model, Prompt, Salt

# On purpose, no variable stands for this flag.
AllNodes: TypeAlias = Annotated[bool, typer.Option("--all-nodes", help="With --controller: yes, on every node.")]
OnlyModel: TypeAlias = Annotated[str | None, typer.Option("--model", metavar="NAME", help="Only this model's chunks.")]


@admin_command
def clear(
    admin: Admin,
    tier: Annotated[
        list[str] | None, typer.Option(metavar="gpu|host|disk", help="Only this tier. Repeat it. Default: all.")
    ] = None,
    model: OnlyModel = None,
    all_nodes: AllNodes = False,
    as_json: Json = False,
) -> None:
    """Empty a node's tiers, or every node's."""
    _check_reach(admin, "clear", model, all_nodes)
    tiers = [name.strip() for names in tier or () for name in names.split(",")]
    _report("Removed", admin.clear(tiers=tiers, model=model or "", all_nodes=all_nodes), as_json)


@admin_command
def delete(
    admin: Admin,
    *,
    model: OnlyModel = None,
    prompt: Prompt,
    salt: Annotated[str | None, typer.Option("--salt", metavar="SALT", help="Only this tenant's chunks.")] = None,
    adapter: Adapter = "",
    all_nodes: AllNodes = False,
    as_json: Json = False,
) -> None:
    """Remove a model's, a salt's or a prefix's chunks.

    They leave every tier, if they match all that is given. A prefix needs --model, and takes with it every prompt
    that shares its first chunk.
    """
    _check_reach(admin, "delete", model, all_nodes)
    if prompt.sources and not model:
        raise InvalidRequest("a prefix belongs to one model; add --model NAME")
    if not prompt.sources and salt == "":
        raise InvalidRequest("--salt is empty, which would delete all that has no salt; name a tenant")
    if not model and salt is None:
        raise InvalidRequest("say what to delete with --model or --salt; `kvmesh clear` removes everything")
    ids = prompt.read(model) if model and prompt.sources else None
    _report("Removed", admin.delete(model or "", ids, salt=salt, adapter=adapter, all_nodes=all_nodes), as_json)


@admin_command
def pin(
    admin: Admin,
    model: Model,
    prompt: Prompt,
    salt: Salt = "",
    adapter: Adapter = "",
    ttl: Annotated[float, typer.Option(metavar="SECONDS", min=0.001, help="How long the pin lasts.")] = 3600,
    node: Nodes = None,
    as_json: Json = False,
) -> None:
    """Keep a cached prefix, such as a system prompt, in host memory."""
    ids = prompt.read(model)
    response = admin.pin(model, ids, salt=salt, adapter=adapter, ttl=ttl, nodes=chosen_nodes(admin, node))
    _report("Pinned", response, as_json)
    if not response.chunks:
        raise NotFound(
            f"no whole chunk of this prefix of {count(len(ids), 'token')} is cached; "
            "send it to an engine first, with the same salt"
        )


@admin_command
def unpin(
    admin: Admin,
    model: Model,
    prompt: Prompt,
    salt: Salt = "",
    adapter: Adapter = "",
    node: Nodes = None,
    as_json: Json = False,
) -> None:
    """Let a pinned prefix be evicted again."""
    response = admin.unpin(model, prompt.read(model), salt=salt, adapter=adapter, nodes=chosen_nodes(admin, node))
    _report("Unpinned", response, as_json)


def _check_reach(admin: Admin, verb: str, model: str | None, all_nodes: bool) -> None:
    # In a script this is an unset variable, and on the wire it would mean every model.
    if model == "":
        raise InvalidRequest("--model is empty; give a name, or leave the flag out to mean every model")
    if all_nodes:
        require_controller(admin, "--all-nodes")
    elif admin.party == "controller":
        raise InvalidRequest(f"this would {verb} on every node; add --all-nodes, or name one by --socket or --address")


def _report(verb: str, response: ChangeResponse, as_json: bool) -> None:
    show(response, as_json, [*node_table(response.nodes), f"{verb} {count(response.chunks, 'chunk')}."])
    fail_for_nodes(response.nodes)
