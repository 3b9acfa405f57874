"""`kvmesh bench`: this machine's tiers, each beside the limit of the hardware under it."""
