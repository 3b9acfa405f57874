"""`kvmesh engine`."""

from collections.abc import Iterator
from typing import Annotated, Literal, TypeAlias

import typer

from kvmesh_api.admin import Admin
from kvmesh_api.v1.admin_pb2 import EngineInfoResponse
from kvmesh_api.v1.model_pb2 import Role
from kvmesh_cli.connection import admin_command
from kvmesh_cli.flags import Json
from kvmesh_cli.output import label, show, table

engine = typer.Typer(help="Inspect the engines on a node, or switch one's role.", rich_markup_mode=None)

Engine: TypeAlias = Annotated[str, typer.Option("--engine", metavar="ID", help="Which one, if there are several.")]


@engine.command()
@admin_command
def info(admin: Admin, engine_id: Engine = "", as_json: Json = False) -> None:
    """List each registered layer's name, shape, dtype and device."""
    response = admin.engine_info(engine_id)
    show(response, as_json, list(_layers(response))[1:] or ["No engine has registered tensors with this node."])


@engine.command()
@admin_command
def checksum(
    admin: Admin,
    slots: Annotated[str, typer.Argument(metavar="SLOTS", help="As '1,2,3,[9,12],17'. Ranges include both ends.")],
    engine_id: Engine = "",
    rank: Annotated[int | None, typer.Option(metavar="N", min=0, help="Which shard, if there are several.")] = None,
    group: Annotated[str, typer.Option(metavar="NAME", help="Which layer group, if there are several.")] = "",
    chunk_slots: Annotated[int, typer.Option(metavar="N", min=0, help="Slots in each checksum; 0 is all.")] = 0,
    per_layer: Annotated[bool, typer.Option("--per-layer", help="Give each layer checksums of its own.")] = False,
    as_json: Json = False,
) -> None:
    """Checksum an engine's live KV. A slot is block id * block tokens + offset."""
    response = admin.checksum(
        slots, engine=engine_id, rank=rank, group=group, chunk_slots=chunk_slots, per_layer=per_layer
    )
    series = [("all", response.checksums), *((layer.name, layer.checksums) for layer in response.layers)]
    rows = [(name, *numbered) for name, checksums in series for numbered in enumerate(checksums)]
    show(response, as_json, [f"Slots {response.slots}", *table(("layer", "chunk", "checksum"), rows)])


@engine.command()
@admin_command
def record_slots(
    admin: Admin,
    switch: Annotated[Literal["on", "off"] | None, typer.Argument(help="Leave it out to read the setting.")] = None,
    as_json: Json = False,
) -> None:
    """Log the slots of each store and retrieve."""
    response = admin.record_slots(None if switch is None else switch == "on")
    show(response, as_json, [f"Recording of slots is {'on' if response.enabled else 'off'}."])


@engine.command()
@admin_command
def role(
    admin: Admin,
    engine_id: Annotated[str, typer.Argument(metavar="ID", help="The engine, as `kvmesh status` names it.")],
    new_role: Annotated[Literal["prefill", "decode", "both"], typer.Argument(metavar="prefill|decode|both")],
    as_json: Json = False,
) -> None:
    """Switch an engine's role. Hand-offs in flight finish."""
    response = admin.switch_role(engine_id, new_role)
    show(response, as_json, [f"{engine_id}: {label(Role, response.previous)} -> {label(Role, response.role)}"])


def _layers(response: EngineInfoResponse) -> Iterator[str]:
    for shard in response.shards:
        yield ""
        yield f"Engine {shard.engine.id}, model {shard.model.name}, shard {shard.rank}/{shard.model.world}"
        rows = [(each.name, list(each.shape), each.dtype, each.device, each.group) for each in shard.layers]
        yield from table(("layer", "shape", "dtype", "device", "group"), rows)
