"""Flags that can also be given as `KVMESH_*` variables."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import typer

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.sizes import parse_size


def setting(flag: str, metavar: str | None, help: str, **options: Any) -> Any:
    """An option such as `--host-memory`, with its variable, `KVMESH_HOST_MEMORY`."""
    variable = "KVMESH_" + flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, envvar=variable, metavar=metavar, help=help, **options)


def size_setting(flag: str, help: str, **options: Any) -> Any:
    return setting(flag, "SIZE", help, parser=checked(parse_size), **options)


def path_setting(flag: str, metavar: str, help: str) -> Any:
    return setting(flag, metavar, help, parser=named_path)


def named_path(text: str | Path) -> Path:
    """In a script an empty path is an unset variable, and to Python it would be the current directory."""
    if text == "":
        raise typer.BadParameter("the path is empty.")
    return Path(text)


def checked(parse: Callable[[str], Any]) -> Callable[[Any], Any]:
    """A parser whose errors name the flag."""

    def parser(value: Any) -> Any:
        try:
            return parse(str(value))
        except InvalidRequest as error:
            raise typer.BadParameter(f"{error}.") from None

    return parser


Tls: TypeAlias = Annotated[
    Path | None, path_setting("--tls", "DIR", "Use mutual TLS, with the ca.crt, tls.crt and tls.key in this directory.")
]
Transport: TypeAlias = Annotated[
    Literal["auto", "ucx", "tcp"], setting("--transport", None, "What carries KV between nodes.")
]
Json: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]
