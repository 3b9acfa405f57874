"""What transfers between nodes count."""

from prometheus_client import Counter

SENT_BYTES = Counter("kvmesh_transfer_sent_bytes", "Bytes pushed to other nodes.", ["transport"])
RECEIVED_BYTES = Counter("kvmesh_transfer_received_bytes", "Verified bytes from other nodes.", ["transport"])
FAILURES = Counter("kvmesh_transfer_failures", "Transfers that ended in an error.", ["side"])
CORRUPT_CHUNKS = Counter("kvmesh_transfer_corrupt_chunks", "Chunks from other nodes that failed their checksum.")
UCX_REBUILDS = Counter("kvmesh_transfer_ucx_rebuilds", "UCX agents replaced to stop a failed write.")

# rate() misses the first count of a series that did not exist before it.
for _side in ("holder", "receiver"):
    FAILURES.labels(_side)
for _transport in ("ucx", "tcp"):
    SENT_BYTES.labels(_transport)
    RECEIVED_BYTES.labels(_transport)
