"""A replica's picture of the cluster, built from the store's records alone. No I/O."""

import logging
from dataclasses import dataclass, field

import numpy as np
from google.protobuf.message import DecodeError

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.keys import model_digest
from kvmesh_api.reports import ID_BYTES, MAX_ENTRY_IDS
from kvmesh_api.v1.model_pb2 import DISK, HOST, Model
from kvmesh_api.v1.records_pb2 import Engines, JournalEntry, Member, Models
from kvmesh_controller import metrics
from kvmesh_controller.engines import EngineDirectory
from kvmesh_controller.index.placement import Placement
from kvmesh_controller.store import records
from kvmesh_controller.store.records import Key, Record

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Node:
    name: str
    lease: int
    holder: int
    address: str = ""
    boot_id: str = ""
    models: list[Model] = field(default_factory=list)
    last_entry: tuple[int, int] = (0, 0)
    """Its number and epoch."""
    awaited_snapshot: int = 0
    """While loading: where the journal starts, until a manifest says that it should start there."""


class Cluster:
    """Give it records in the order in which they were written or, if `loading`, members first and then by key."""

    def __init__(self, *, loading: bool = False) -> None:
        self.nodes: dict[str, Node] = {}
        self.by_holder: dict[int, Node] = {}
        self.placement = Placement()
        self.engines = EngineDirectory()
        self._loading = loading
        self._damaged: dict[str, int] = {}
        self._batch: list[tuple[bytes, int]] = []
        self._batch_holder = self._batch_ids = 0

    def put(self, record: Record) -> None:
        """Placement may not show it until `flush`."""
        if not (key := records.parse_key(record.key)):
            return
        node = self.nodes.get(key.node)
        try:
            if not key.kind:
                self._put_member(key.node, record)
            elif node and node.lease == record.lease and key.node not in self._damaged:
                self._put_detail(node, key, record.value)
        except (DecodeError, InvalidRequest) as error:
            if not key.kind:
                self._remove(key.node)
            self._damage(key.node, record.lease, str(error))

    def delete(self, key: bytes) -> None:
        """Only a member's deletion matters: other records go with it, or because a snapshot has replaced them."""
        if key.startswith(records.MEMBERS) and (parsed := records.parse_key(key)):
            self._remove(parsed.node)

    def flush(self) -> None:
        """Apply the entries of one node that have been gathered, since a batch costs much the same at any size."""
        if self._batch_ids:
            lists, tiers = zip(*self._batch, strict=True)
            counts = [len(one) // ID_BYTES for one in lists]
            ids = np.frombuffer(b"".join(lists), "<u8")
            self.placement.update(self._batch_holder, ids, np.repeat(np.array(tiers, np.uint8), counts))
            metrics.CHANGES.inc(len(ids))
        self._batch, self._batch_ids = [], 0

    def finish_loading(self) -> None:
        self.flush()
        self._loading = False
        for node in self.nodes.values():
            if node.awaited_snapshot:
                self._damage(node.name, node.lease, f"its entries before {node.awaited_snapshot} are missing")

    def damaged(self) -> list[int]:
        """The leases of nodes whose records make no sense. Revoke them, and the nodes will report everything again."""
        return list(self._damaged.values())

    def layouts(self, name: str) -> list[Model]:
        """Every distinct model that a node knows by this name."""
        known = [model for node in self.nodes.values() for model in node.models if model.name == name]
        return sorted({model.SerializeToString(): model for model in known}.values(), key=model_digest)

    def model_names(self) -> list[str]:
        return sorted({model.name for node in self.nodes.values() for model in node.models})

    def _put_member(self, name: str, record: Record) -> None:
        member = Member.FromString(record.value)
        node = self.nodes.get(name)
        if not node or node.lease != record.lease:
            self._remove(name)
            node = Node(name, record.lease, self.placement.add_holder())
            self.nodes[name] = self.by_holder[node.holder] = node
        node.address, node.boot_id = member.address, member.boot_id

    def _remove(self, name: str) -> None:
        self._damaged.pop(name, None)
        if node := self.nodes.pop(name, None):
            self.flush()
            del self.by_holder[node.holder]
            self.placement.remove_holder(node.holder)
            self.engines.update(name, [])

    def _put_detail(self, node: Node, key: Key, value: bytes) -> None:
        if key.kind == records.MODELS:
            records.check_description(models := Models.FromString(value))
            node.models = list(models.models)
        elif key.kind == records.ENGINES:
            records.check_description(engines := Engines.FromString(value))
            self.engines.update(node.name, engines.engines)
        elif key.boot_id == node.boot_id and (key.number, key.epoch) > node.last_entry:
            self._put_entry(node, key, JournalEntry.FromString(value))

    def _put_entry(self, node: Node, key: Key, entry: JournalEntry) -> None:
        records.check_entry(entry)
        if entry.number != key.number:
            raise InvalidRequest(f"the key of its entry {key.number} holds entry {entry.number}")
        # A number comes again under a higher epoch if the node never heard that it was stored.
        if entry.number > node.last_entry[0] + 1:
            if node.last_entry[0] or not self._loading:
                raise InvalidRequest(f"its entry {entry.number} follows entry {node.last_entry[0]}")
            node.awaited_snapshot = entry.number
        node.last_entry = key.number, key.epoch
        if entry.snapshot_start >= node.awaited_snapshot:
            node.awaited_snapshot = 0
        if self._loading or not entry.restates:
            self._gather(node.holder, entry)

    def _gather(self, holder: int, entry: JournalEntry) -> None:
        count = records.count_ids(entry)
        if holder != self._batch_holder or self._batch_ids + count > MAX_ENTRY_IDS:
            self.flush()
        self._batch += (entry.removed, 0), (entry.disk, DISK), (entry.host, HOST)
        self._batch_holder = holder
        self._batch_ids += count

    def _damage(self, name: str, lease: int, reason: str) -> None:
        log.error("the records of node %r are damaged, so it will be made to report again: %s", name, reason)
        metrics.DAMAGED_RECORDS.inc()
        self._damaged[name] = lease
