"""Format 1: the names of our files, and the bytes in them. Every later release must read this."""

import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

from google.protobuf.message import DecodeError
from xxhash import xxh3_64_digest, xxh32_hexdigest

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.keys import NAMESPACE_BYTES, check_model
from kvmesh_api.v1.model_pb2 import Namespace

VERSION = 1
RECORD_BYTES = 128
MAX_SLOTS = 8192

_NAME = re.compile(r"(?P<stem>kvmesh-v(?P<version>[0-9]{1,9})-(?P<title>[a-z0-9-]+))\.(?P<check>[0-9a-f]{8})")
_SLAB_TITLE = re.compile(r"slab-([0-9]{1,15})-([0-9]{1,4})-[0-9a-f]+")
_RECORD = struct.Struct("<B?32s17p17p4xQQQ24x")
_LENGTH = struct.Struct("<I")
_SEAL_BYTES = 8


def file_name(title: str, version: int = VERSION) -> str:
    """A name that ends in its own checksum, so that a file is known to be ours however damaged its bytes are."""
    stem = f"kvmesh-v{version}-{title}"
    return f"{stem}.{xxh32_hexdigest(stem.encode())}"


def parse_name(name: str) -> tuple[int, str] | None:
    """The version and title of a file of ours. None for anybody else's."""
    match = _NAME.fullmatch(name)
    if not match or xxh32_hexdigest(match["stem"].encode()) != match["check"]:
        return None
    return int(match["version"]), match["title"]


LAYOUTS_NAME = file_name("layouts")
NEXT_LAYOUTS_NAME = file_name("layouts-next")


def slab_name(chunk_bytes: int, slots: int, serial: int) -> str:
    return file_name(f"slab-{chunk_bytes}-{slots}-{serial:x}")


def parse_slab_title(title: str) -> tuple[int, int] | None:
    """The chunk size and the number of slots. None if the file is not a slab."""
    match = _SLAB_TITLE.fullmatch(title)
    if not match or not int(match[1]) or not 0 < int(match[2]) <= MAX_SLOTS:
        return None
    return int(match[1]), int(match[2])


class Record(NamedTuple):
    """What a slot holds."""

    version: int
    chained: bool
    key: bytes
    parent: bytes
    tenant: bytes
    size_bytes: int
    checksum: int
    written_ns: int

    def pack(self) -> bytes:
        return _seal(_RECORD.pack(*self))


def unpack_record(table: bytes | bytearray, slot: int) -> Record:
    """Read a record that is known to be sound."""
    return Record._make(_RECORD.unpack_from(table, slot * RECORD_BYTES))


def is_sealed(data: bytes) -> bool:
    return xxh3_64_digest(data[:-_SEAL_BYTES]) == data[-_SEAL_BYTES:]


def needed_parent(key: bytes, parent: bytes, chained: bool) -> bytes | None:
    """The key of the chunk without which this one is useless."""
    return key[:NAMESPACE_BYTES] + parent if chained and parent else None


def pack_layouts(messages: Iterable[bytes]) -> bytes:
    return _seal(b"".join(_LENGTH.pack(len(message)) + message for message in messages))


def unpack_layouts(data: bytes) -> list[Namespace] | None:
    """None if the file is damaged."""
    if not is_sealed(data):
        return None
    body, at, namespaces = data[:-_SEAL_BYTES], 0, []
    try:
        while at < len(body):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(body, at)[0]
            namespaces.append(Namespace.FromString(body[start:at]))
            check_model(namespaces[-1].model)
    except (struct.error, DecodeError, InvalidRequest):
        return None
    return namespaces


def _seal(body: bytes) -> bytes:
    return body + xxh3_64_digest(body)
