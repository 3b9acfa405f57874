"""Flags that can also be given as `KVMESH_*` variables."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.sizes import parse_size


def setting(flag: str, metavar: str | None, help: str, **options: Any) -> Any:
    """An option such as `--host-memory`, with its variable, `KVMESH_HOST_MEMORY`."""
    variable = "KVMESH_" + flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, envvar=variable, metavar=metavar, help=help, **options)


def size_setting(flag: str, help: str, **options: Any) -> Any:
    return setting(flag, "SIZE", help, parser=checked(parse_size), **options)


def checked(parse: Callable[[str], Any]) -> Callable[[Any], Any]:
    """A parser whose errors name the flag."""

    def parser(value: Any) -> Any:
        try:
            return parse(str(value))
        except InvalidRequest as error:
            raise typer.BadParameter(f"{error}.") from None

    return parser


Tls: TypeAlias = Annotated[
    Path | None, setting("--tls", "DIR", "Use mutual TLS, with the ca.crt, tls.crt and tls.key in this directory.")
]
Json: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]
