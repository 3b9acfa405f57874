"""The disk tier. `tier.DiskTier` is its whole interface, and docs/disk.md describes its files."""
