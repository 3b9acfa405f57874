"""What a controller counts."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)

NODES = Gauge("kvmesh_controller_nodes", "Nodes in the cluster")
ENGINES = Gauge("kvmesh_controller_engines", "Engines in the cluster")
PLACEMENTS = Gauge("kvmesh_controller_placements", "Chunks in the cluster, counted once for each holder")
LAG_SECONDS = Gauge("kvmesh_controller_lag_seconds", "How far this replica's index is behind etcd")
STORE_REACHABLE = Gauge("kvmesh_controller_store_reachable", "1 while this replica is following its store")
CHANGES = Counter("kvmesh_controller_changes", "Placement changes applied to the index")
SNAPSHOTS = Counter("kvmesh_controller_snapshots", "Journals folded into snapshots through this replica")
DAMAGED_RECORDS = Counter("kvmesh_controller_damaged_records", "Times that a node's records made no sense")
JOINS = Counter("kvmesh_controller_joins", "Nodes' attempts to join through this replica", ["outcome"])
PREFETCHES = Counter("kvmesh_controller_prefetches", "Warm prefetches for routed requests", ["outcome"])
LOCATE_SECONDS = Histogram("kvmesh_controller_locate_seconds", "Time to answer Locate", buckets=_SECONDS)
ROUTE_SECONDS = Histogram("kvmesh_controller_route_seconds", "Time to answer Route", buckets=_SECONDS)

for _outcome in ("new", "resumed", "refused"):
    JOINS.labels(_outcome)
for _outcome in ("started", "failed", "dropped"):
    PREFETCHES.labels(_outcome)
