"""Tables and JSON. Names come from engines and their users, so every line is made printable on its way out."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from kvmesh_api.errors import Unavailable
from kvmesh_api.v1.admin_pb2 import NodeResult
from kvmesh_serving.logs import printable


def say(*lines: str) -> None:
    for line in lines:
        typer.echo(printable(line))


def show(response: Message, as_json: bool, lines: Iterable[str]) -> None:
    """Print a response as JSON, or else these lines."""
    if as_json:
        print_json(plain(response))
    else:
        say(*lines)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> list[str]:
    """Aligned lines, or none if there are no rows. Nothing is cut short or wrapped, so they can be searched."""
    body = [[_cell(value) for value in row] for row in rows]
    if not body:
        return []
    lines = [[title.upper() if title.islower() else title for title in header], *body]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def label(enum: Any, value: int) -> str:
    """An enum's value as users write it, or nothing if it is unspecified."""
    return _name(enum.DESCRIPTOR, value)


def fail_for(noun: str, errors: Iterable[tuple[str, str]]) -> None:
    """End the command if any of these (name, error) pairs has an error."""
    failures = [(name, error) for name, error in errors if error]
    if failures:
        others = f" (and {count(len(failures) - 1, f'other {noun}')})" if len(failures) > 1 else ""
        raise Unavailable(f"{noun} {failures[0][0]} failed{others}: {failures[0][1]}")


def fail_for_nodes(results: Iterable[NodeResult]) -> None:
    fail_for("node", ((result.node, result.error) for result in results))


def node_table(results: Sequence[NodeResult]) -> list[str]:
    """A row for each node, unless there is only one."""
    rows = [(result.node, result.chunks, result.error) for result in results]
    return table(("node", "chunks", "error"), rows) if len(rows) > 1 else []


def plain(message: Message) -> dict[str, Any]:
    """A message as JSON values. Protobuf's own mapping would write 64-bit counts as strings."""
    return {
        field.name: None if field.has_presence and not message.HasField(field.name) else _plain(field, value)
        for field in message.DESCRIPTOR.fields
        for value in [getattr(message, field.name)]
    }


def _plain(field: FieldDescriptor | Any, value: Any) -> Any:
    if isinstance(value, Message):
        return plain(value)
    if isinstance(value, bytes):
        return list(value)
    if field.enum_type and isinstance(value, int):
        return _name(field.enum_type, value) or None
    if isinstance(value, str | float | int):
        return value
    return dict(value) if hasattr(value, "items") else [_plain(field, item) for item in value]


def _name(enum: Any, value: int) -> str:
    # A value from a newer release stays a number.
    known = enum.values_by_number.get(value)
    return (known.name.lower() if known else str(value)) if value else ""


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else printable(str(value)) or "-"
