"""What the disk tier counts."""

from prometheus_client import Counter, Gauge

_errors = Counter("kvmesh_disk_errors_total", "Faults of the disk tier.", ["kind"])
ERRORS = {kind: _errors.labels(kind) for kind in ("damaged", "full", "vanished", "io")}

_skipped = Counter("kvmesh_disk_skipped_writes_total", "Chunks in host memory that did not reach disk.", ["reason"])
SKIPPED = {reason: _skipped.labels(reason) for reason in ("behind", "no_room", "failed")}

_moved = Counter("kvmesh_disk_bytes_total", "KV bytes read from and written to disk.", ["direction"])
READ_BYTES, WRITTEN_BYTES = _moved.labels("read"), _moved.labels("write")

PENDING = Gauge("kvmesh_disk_pending_writes", "Chunks that wait to be written to disk.")
