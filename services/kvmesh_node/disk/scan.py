"""Reading a directory's tables back. It blocks, and changes nothing."""

import contextlib
import errno
import os
from dataclasses import dataclass, field
from pathlib import Path

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.v1.model_pb2 import Namespace
from kvmesh_node.disk.directory import Directory
from kvmesh_node.disk.format import (
    LAYOUTS_NAME,
    RECORD_BYTES,
    VERSION,
    is_sealed,
    needed_parent,
    parse_slab_title,
    unpack_layouts,
    unpack_record,
)
from kvmesh_node.disk.index import Found, pack_place
from kvmesh_node.disk.layouts import MAX_LAYOUTS_BYTES
from kvmesh_node.disk.slab import Slab

_EMPTY = bytes(RECORD_BYTES)


@dataclass
class Scan:
    slabs: list[Slab] = field(default_factory=list)
    chunks: list[Found] = field(default_factory=list)
    namespaces: list[Namespace] = field(default_factory=list)
    damaged: int = 0

    def forget_chunks(self) -> None:
        """Leave the slabs empty, so that the writer deletes them."""
        self.chunks = []
        for slab in self.slabs:
            slab.free = list(reversed(range(slab.slots)))
            slab.stale = set(slab.free)


def open_directory(path: Path, *, create: bool) -> tuple[Directory, Scan]:
    """Lock a directory and read it."""
    try:
        if create:
            path.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as on_failure:
            directory = on_failure.enter_context(contextlib.closing(Directory(path)))
            if not os.access(path, os.W_OK | os.X_OK):
                raise InvalidRequest(f"the disk directory {str(path)!r} is not writable by user {os.getuid()}")
            found = _scan(directory)
            on_failure.pop_all()
    except OSError as error:
        raise InvalidRequest(
            f"cannot use {str(path)!r} as a disk directory: {error.strerror}; give --disk a directory of this user's"
        ) from None
    return directory, found


def _scan(directory: Directory) -> Scan:
    found = Scan()
    for name, title in directory.our_files().items():
        if geometry := parse_slab_title(title):
            _scan_slab(directory, Slab(name, *geometry), found)
        elif name == LAYOUTS_NAME:
            namespaces = unpack_layouts(_read(directory, name, 2 * MAX_LAYOUTS_BYTES, found)[0])
            found.namespaces = namespaces or []
            found.damaged += namespaces is None
    return found


def _scan_slab(directory: Directory, slab: Slab, found: Scan) -> None:
    table, file_bytes = _read(directory, slab.name, slab.table_bytes, found)
    found.damaged += 0 < file_bytes < slab.table_bytes
    table = table.ljust(slab.table_bytes, b"\0")
    whole_slots = (file_bytes - slab.table_bytes) // slab.slot_bytes
    slab.exists, slab.table, slab.free = True, bytearray(table), []
    for slot in reversed(range(slab.slots)):
        packed = table[slot * RECORD_BYTES : (slot + 1) * RECORD_BYTES]
        if is_sealed(packed):
            version, chained, key, parent, _, size_bytes, _, written_ns = unpack_record(packed, 0)
            if version == VERSION and size_bytes == slab.chunk_bytes and slot < whole_slots:
                found.chunks.append((written_ns, key, needed_parent(key, parent, chained), pack_place(slab, slot)))
                continue
            directory.check_version(version)
        slab.free.append(slot)
        found.damaged += packed != _EMPTY
        # A crash may have left bytes in a slot that never got its record.
        if packed != _EMPTY or slot <= whole_slots:
            slab.stale.add(slot)
    found.slabs.append(slab)


def _read(directory: Directory, name: str, size_bytes: int, found: Scan) -> tuple[bytes, int]:
    try:
        return directory.read_start(name, size_bytes)
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG, errno.EUCLEAN):
            raise
        found.damaged += 1
        return b"", 0
