"""What a node counts as it works. Its state is read at scrape time, by `admin.status`."""

from prometheus_client import Counter, Histogram

from kvmesh_api.v1.model_pb2 import DISK, GPU, HOST, PEER

TIER_NAMES: dict[int, str] = {GPU: "gpu", HOST: "host", DISK: "disk", PEER: "peer"}

_SECONDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 5)
_PATHS = ("store", "retrieve", "disk_load", "peer_load", "gpu_fill")

ASKED_TOKENS = Counter("kvmesh_asked_tokens", "Tokens in whole chunks that lookups asked for")
_hit_tokens = Counter("kvmesh_hit_tokens", "Tokens that lookups found, by the slowest tier needed", ["tier"])
HIT_TOKENS = {tier: _hit_tokens.labels(name) for tier, name in TIER_NAMES.items()}
_misses = Counter("kvmesh_misses", "Lookups that found less than they asked for, by reason", ["reason"])
MISSES = {
    reason: _misses.labels(reason)
    for reason in ("not_cached", "other_namespace", "incomplete", "peer_failed", "controller_away")
}
LOOKUP_SECONDS = Histogram("kvmesh_lookup_seconds", "Time that the node spent on a lookup", buckets=_SECONDS)

_bytes = Counter("kvmesh_moved_bytes", "KV bytes moved, by path", ["path"])
_seconds = Histogram("kvmesh_move_seconds", "Time that a transfer took, by path", ["path"], buckets=_SECONDS)
_MOVES = {path: (_bytes.labels(path), _seconds.labels(path)) for path in _PATHS}

DROPPED_STORES = Counter("kvmesh_dropped_stores", "Stores that were cut short for lack of room")
FAILED_RETRIEVES = Counter("kvmesh_failed_retrieves", "Retrieves that ended before their last chunk")
PEER_FAILURES = Counter("kvmesh_peer_failures", "Calls to peers that failed or timed out")


def moved(path: str, size_bytes: int, seconds: float) -> None:
    moved_bytes, move_seconds = _MOVES[path]
    moved_bytes.inc(size_bytes)
    move_seconds.observe(seconds)


def total(*counters: Counter) -> int:
    """The sum of some counters, for a status report."""
    samples = (sample for counter in counters for family in counter.collect() for sample in family.samples)
    return int(sum(sample.value for sample in samples if sample.name.endswith("_total")))
