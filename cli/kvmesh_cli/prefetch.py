"""`kvmesh prefetch`."""

import sys
import time
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from kvmesh_api.admin import Admin
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.v1.admin_pb2 import PrefetchStatusResponse
from kvmesh_cli.connection import Nodes, admin_command, chosen_nodes
from kvmesh_cli.flags import Json
from kvmesh_cli.output import count, fail_for_nodes, node_table, plain, print_json, say, show
from kvmesh_cli.prompts import Adapter, Model, Prompt, Salt

_SLOWEST_POLL_S = 0.2


@admin_command
def prefetch(
    admin: Admin,
    *,
    model: Model = "",
    prompt: Prompt,
    salt: Salt = "",
    adapter: Adapter = "",
    world_size: Annotated[int, typer.Option(metavar="N", min=0, help="Only layouts of N shards; 0 is all.")] = 0,
    source: Annotated[Literal["disk", "peer"] | None, typer.Option(help="Load only from here.")] = None,
    target: Annotated[Literal["host", "gpu"], typer.Option(help="The tier to load into.")] = "host",
    node: Nodes = None,
    wait: Annotated[bool, typer.Option(help="Follow the job to its end, or only print its id.")] = True,
    job: Annotated[str | None, typer.Option(metavar="ID", help="Follow this job, and start none.")] = None,
    as_json: Json = False,
) -> None:
    """Load a prefix from disk or peers, ahead of its requests."""
    if job:
        return _follow(admin, job, wait, as_json)
    if not model:
        raise InvalidRequest("give --model NAME and a prefix, or --job ID")
    ids, nodes = prompt.read(model), chosen_nodes(admin, node)
    started = admin.prefetch(
        model, ids, salt=salt, adapter=adapter, world_size=world_size, source=source, target=target, nodes=nodes
    )
    if started.job_id and wait:
        _follow(admin, started.job_id, wait, as_json)
    elif started.job_id:
        show(started, as_json, [started.job_id])
    else:
        fail_for_nodes(started.nodes)
        show(started, as_json, [f"Nothing to load: a prefix of {count(len(ids), 'token')} fills no chunk."])
    fail_for_nodes(started.nodes)


def _follow(admin: Admin, job_id: str, wait: bool, as_json: bool) -> None:
    status = _wait(admin, job_id) if wait else admin.prefetch_status(job_id)
    if as_json:
        print_json({"job_id": job_id, **plain(status)})
    else:
        so_far = " so far" if status.state == status.PENDING else ""
        say(*node_table(status.nodes), f"Found {status.found_keys:,} of {count(status.total_keys, 'key')}{so_far}.")
    fail_for_nodes(status.nodes)


def _wait(admin: Admin, job_id: str) -> PrefetchStatusResponse:
    columns = ("Loading", BarColumn(), MofNCompleteColumn(), "keys", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        bar, pause_s = progress.add_task("", total=None), 0.01
        while True:
            status = admin.prefetch_status(job_id)
            progress.update(bar, completed=status.found_keys, total=status.total_keys)
            if status.state != status.PENDING:
                return status
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, _SLOWEST_POLL_S)
