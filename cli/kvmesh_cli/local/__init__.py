"""Real servers on this machine, for `kvmesh up`, the demo, tests and benchmarks."""

from kvmesh_cli.local.cluster import LocalCluster
from kvmesh_cli.local.process import Process

__all__ = ["LocalCluster", "Process"]
