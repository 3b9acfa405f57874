"""The flags by which every admin command finds a node or a cluster."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from kvmesh_api.admin import Admin
from kvmesh_api.errors import InvalidRequest
from kvmesh_cli.flags import Tls, path_setting, setting
from kvmesh_cli.prompts import Prompt

Nodes: TypeAlias = Annotated[
    list[str] | None, typer.Option("--node", metavar="NAME", help="With --controller: only this node. Repeat it.")
]


def _connect(
    context: typer.Context,
    socket: Annotated[Path | None, path_setting("--socket", "PATH", "A node's socket. Default: per user.")] = None,
    controller: Annotated[str | None, setting("--controller", "HOST:PORT,...", "A cluster's controllers.")] = None,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="One node's --listen address.")] = None,
    tls: Tls = None,
    timeout: Annotated[float, setting("--timeout", "SECONDS", "How long to wait for an answer.")] = 60,
) -> Admin:
    """What was typed beats a variable. Between equals the socket wins, since it reaches the least."""

    def typed(name: str) -> bool:
        source = context.get_parameter_source(name)
        return source is not None and source.name == "COMMANDLINE"

    only_controllers_answer = context.info_name in ("locate", "route")
    if not typed("socket") and (typed("address") or typed("controller") or (controller and only_controllers_answer)):
        socket = None
    return Admin(socket, controller=controller, address=address, tls=tls, timeout=timeout)


def admin_command(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the connection flags, and pass it an `Admin` first. A `Prompt` becomes its flags likewise."""
    connection, prompt = (inspect.signature(each).parameters for each in (_connect, Prompt))
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def connected(**arguments: Any) -> None:
        if prompt.keys() <= arguments.keys():
            arguments["prompt"] = Prompt(**{name: arguments.pop(name) for name in prompt})
        with _connect(**{name: arguments.pop(name) for name in connection}) as admin:
            command(admin, **arguments)

    flags = [flag for each in own for flag in (prompt.values() if each.annotation is Prompt else [each])]
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*flags, *connection.values())]
    connected.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    connected.__annotations__ = {each.name: each.annotation for each in parameters}
    return connected


def chosen_nodes(admin: Admin, nodes: list[str] | None) -> list[str]:
    """A node would ignore --node, and act although another was named."""
    if nodes:
        require_controller(admin, "--node")
    return nodes or []


def require_controller(admin: Admin, what: str) -> None:
    if admin.party != "controller":
        raise InvalidRequest(
            f"{what} needs --controller HOST:PORT, but this would go to the one node at {admin.targets[0]}"
        )
