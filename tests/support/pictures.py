"""A controller's picture of a cluster, built from records with no server."""

from collections import Counter

from kvmesh_api.keys import placement_ids_of_keys
from kvmesh_api.v1.model_pb2 import DISK, HOST
from kvmesh_api.v1.records_pb2 import Engines, JournalEntry, Member, Models
from kvmesh_controller.cluster import Cluster
from kvmesh_controller.store import records
from kvmesh_controller.store.records import Record

_LEASE = 1


class Picture:
    def __init__(self):
        self.cluster = Cluster()
        self._numbers = Counter()

    def node(self, name, *statuses):
        """Add a node, or replace its engines."""
        self._put(records.member_key(name), Member(boot_id="boot", epoch=1, address=f"{name}:1"))
        self._put(records.node_key(name, records.MODELS), Models(models=[status.model for status in statuses]))
        self._put(records.node_key(name, records.ENGINES), Engines(engines=statuses))

    def hold(self, name, keys, tier=HOST):
        self._numbers[name] += 1
        field = {HOST: "host", DISK: "disk", 0: "removed"}[tier]
        entry = JournalEntry(number=self._numbers[name], **{field: placement_ids_of_keys(b"".join(keys)).tobytes()})
        self._put(records.entry_key(name, "boot", entry.number, 1), entry)

    def drop(self, name):
        self.cluster.delete(records.member_key(name))

    def _put(self, key, message):
        self.cluster.put(Record(key, message.SerializeToString(), _LEASE))
        self.cluster.flush()
