"""The keys of format 1, and the checks on its values. Keys here leave out the store's prefix."""

from typing import Final, NamedTuple
from urllib.parse import quote, unquote

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.keys import check_model
from kvmesh_api.limits import check_name
from kvmesh_api.reports import ID_BYTES, MAX_DESCRIPTION_BYTES, MAX_ENTRY_IDS
from kvmesh_api.v1.records_pb2 import Engines, JournalEntry, Models

FORMAT = 1
FORMAT_KEY = b"format"
MEMBERS = b"members/"
MODELS: Final = "models"
ENGINES: Final = "engines"
JOURNAL: Final = "journal"


class Record(NamedTuple):
    key: bytes
    value: bytes
    lease: int


class Key(NamedTuple):
    """A key, taken apart. `kind` is empty for a member."""

    node: str
    kind: str = ""
    boot_id: str = ""
    number: int = 0
    epoch: int = 0


def member_key(node: str) -> bytes:
    return MEMBERS + quote(node, safe="").encode()


def node_key(node: str, kind: str = "") -> bytes:
    """With no kind, what the keys of all the node's records but its member record begin with."""
    return f"nodes/{quote(node, safe='')}/{kind}".encode()


def entry_key(node: str, boot_id: str, number: int, epoch: int) -> bytes:
    return node_key(node, f"{JOURNAL}/{quote(boot_id, safe='')}/{number:016x}/{epoch:016x}")


def parse_key(key: bytes) -> Key | None:
    """None for a key that is not a node's."""
    try:
        match key.decode().split("/"):
            case ["members", node]:
                return Key(unquote(node))
            case ["nodes", node, "models" | "engines" as kind]:
                return Key(unquote(node), kind)
            case ["nodes", node, "journal", boot_id, number, epoch]:
                return Key(unquote(node), JOURNAL, unquote(boot_id), int(number, 16), int(epoch, 16))
    except ValueError:
        pass
    return None


def count_ids(entry: JournalEntry) -> int:
    sizes = len(entry.host), len(entry.disk), len(entry.removed)
    if any(size % ID_BYTES for size in sizes) or sum(sizes) > MAX_ENTRY_IDS * ID_BYTES:
        raise InvalidRequest(f"an entry lists {sizes} bytes; give up to {MAX_ENTRY_IDS} ids of {ID_BYTES} bytes each")
    return sum(sizes) // ID_BYTES


def check_entry(entry: JournalEntry) -> None:
    count_ids(entry)
    if entry.snapshot_start > entry.number:
        raise InvalidRequest(f"entry {entry.number} commits a snapshot that starts later, at {entry.snapshot_start}")


def check_description(description: Models | Engines) -> None:
    if (size_bytes := description.ByteSize()) > MAX_DESCRIPTION_BYTES:
        raise InvalidRequest(f"a node's description has {size_bytes} bytes; the limit is {MAX_DESCRIPTION_BYTES}")
    if isinstance(description, Models):
        for model in description.models:
            check_model(model)
        return
    for status in description.engines:
        check_name("an engine's id", status.engine.id)
        check_model(status.model)
