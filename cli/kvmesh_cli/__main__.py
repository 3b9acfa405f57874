"""The entry point. It imports only the command that was asked for, and turns each failure into one line."""

import importlib
import io
import os
import sys
from typing import Any, NoReturn

# Each command's module, and its function or group of subcommands.
COMMANDS = {
    "node": "servers:node",
    "controller": "servers:controller",
    "gateway": "servers:gateway",
    "up": "up:up",
    "demo": "demo:command",
    "status": "status:status",
    "clear": "changes:clear",
    "delete": "changes:delete",
    "pin": "changes:pin",
    "unpin": "changes:unpin",
    "prefetch": "prefetch:prefetch",
    "locate": "placement:locate",
    "route": "placement:route",
    "link": "links:link",
    "probe": "probes:probe",
    "engine": "engines:engine",
    "doctor": "doctor.command:doctor",
    "bench": "bench.command:bench",
    "replay": "replay:command",
    "certs": "certs:certs",
}
_EXTRAS = {
    "server": (
        "aetcd aiohttp cryptography grpc_health grpc_reflection orjson prometheus_client rich typer uvloop xxhash"
    ),
    "ucx": "nixl_cu12",
    "gpu": "cuda triton",
    "demo": "tokenizers torch transformers",
}


def main() -> None:
    # gRPC would otherwise print, in a format of its own, each failure that we go on to report.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may have letters that the locale lacks.
    try:
        sys.exit(_run(sys.argv[1:]))
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        for extra, modules in _EXTRAS.items():
            if module in modules.split():
                # The demo's extra brings all the others that it needs.
                wanted = "demo" if sys.argv[1:2] == ["demo"] else extra
                _fail(f"this command needs {module}, which is not installed; run: pip install 'kvmesh[{wanted}]'")
        raise
    except KeyboardInterrupt:
        sys.exit(130)


def build(names: list[str]) -> Any:
    """The `kvmesh` group, with these commands in it."""
    import typer

    settings = {"max_content_width": 120, "help_option_names": ["--help", "-h"]}
    app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=settings)

    @app.callback()
    def kvmesh(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
        """A distributed KV cache for LLM inference."""

    for name in names:
        module, _, attribute = COMMANDS[name].partition(":")
        command = getattr(importlib.import_module(f"kvmesh_cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return typer.main.get_command(app)


def _run(arguments: list[str]) -> int | None:
    if arguments[:1] == ["--version"]:
        from kvmesh_api import VERSION

        print(f"kvmesh {VERSION}")
        return 0

    import typer

    from kvmesh_api.errors import Error

    command = build([name for name in arguments[:1] if name in COMMANDS] or list(COMMANDS))
    try:
        status: int | None = command.main(arguments or ["--help"], "kvmesh", standalone_mode=False)
    except typer.TyperException as error:
        _fail(_misuse(error.format_message(), getattr(error, "ctx", None)), 2)
    except (Error, OSError) as error:
        _fail(str(error))
    return status


def _misuse(message: str, context: Any) -> str:
    message = message if message.endswith((".", "?")) else f"{message}."
    if context and context.parent and (commands := getattr(context.command, "commands", None)):
        *others, last = commands
        message += f" Choose {', '.join(others)} or {last}."
    return f"{message} See `{context.command_path if context else 'kvmesh'} --help`."


def _fail(message: str, status: int = 1) -> NoReturn:
    from kvmesh_serving.logs import printable

    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()
