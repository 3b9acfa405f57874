"""kvmesh, LMCache, Mooncake and the machine's limits, on one workload in one run."""
