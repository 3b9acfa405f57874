"""Request traces: one JSON object a line, in the format that Mooncake's traces are published in."""

import hashlib
import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.hashes import HASH_BYTES
from kvmesh_api.keys import NAMESPACE_BYTES
from kvmesh_api.limits import MAX_CHUNKS, MAX_MESSAGE_BYTES

NAMESPACE = bytes(NAMESPACE_BYTES)

log = logging.getLogger(__name__)


class Request(NamedTuple):
    time_s: float | None
    keys: list[bytes]
    """One for each whole chunk."""


def read_trace(path: Path, chunk_tokens: int) -> list[Request]:
    requests, warned = [], False
    for number, line in _lines(path):
        try:
            time_s, ids, tokens = _fields(line)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"line {number} of {str(path)!r}: {error}") from None
        if tokens is not None:
            if not warned and not tokens // chunk_tokens <= len(ids) <= -(-tokens // chunk_tokens):
                warned = True
                log.warning(
                    "line %d has %d ids for %d tokens; if an id does not stand for %d tokens, set --chunk-tokens",
                    *(number, len(ids), tokens, chunk_tokens),
                )
            del ids[tokens // chunk_tokens :]
        requests.append(Request(time_s, keys_of(ids)))
    if not requests:
        raise InvalidRequest(f"{str(path)!r} has no requests")
    return requests


def keys_of(ids: list[int | str]) -> list[bytes]:
    """Chain the ids, as prefix hashes are: the same id after another prefix is another chunk."""
    sha, keys = hashlib.sha256(), []
    for one in ids:
        sha.update(f"{one!r},".encode())
        keys.append(NAMESPACE + sha.digest()[:HASH_BYTES])
    return keys


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_MESSAGE_BYTES + 1), ""), 1):
                if len(line) > MAX_MESSAGE_BYTES or not line.isspace():
                    yield number, line
    except OSError as error:
        raise InvalidRequest(f"cannot read {str(path)!r}: {error.strerror}") from None


def _fields(line: str) -> tuple[float | None, list[int | str], int | None]:
    if len(line) > MAX_MESSAGE_BYTES:
        raise ValueError(f"it is longer than the limit of {MAX_MESSAGE_BYTES} characters")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} at column {error.colno}; give one JSON object a line, in UTF-8") from None
    if not isinstance(record, dict) or not isinstance(ids := record.get("hash_ids"), list):
        raise ValueError('expected an object with a list "hash_ids", such as {"hash_ids": [0, 1, 2]}')
    if len(ids) > MAX_CHUNKS:
        raise ValueError(f"{len(ids)} ids are more than the limit of {MAX_CHUNKS}")
    if not set(map(type, ids)) <= {int, str}:
        raise ValueError('"hash_ids" must hold integers or strings')
    milliseconds, tokens = _number(record, "timestamp"), _number(record, "input_length")
    return None if milliseconds is None else milliseconds / 1000, ids, None if tokens is None else int(tokens)


def _number(record: dict[str, object], name: str) -> float | None:
    value = record.get(name)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= sys.float_info.max:
        raise ValueError(f'"{name}" is {value!r:.40}; give a number, 0 or more')
    return value
