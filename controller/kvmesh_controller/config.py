"""A controller's settings."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ControllerConfig:
    listen: str
    etcd: tuple[str, ...] = ()
    """Without any, the records stay in this process, and there can be no other replica."""
    etcd_tls: Path | None = None
    etcd_prefix: str = "/kvmesh"
    metrics: str | None = None
    tls: Path | None = None
    history_s: float = 60.0
    """How much of etcd's history outlives a compaction. A new replica must be able to read all records in this time."""
