"""The cache server: one on each machine, which owns its GPU, host and disk tiers."""
