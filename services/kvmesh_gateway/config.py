"""A gateway's settings."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class GatewayConfig:
    listen: str
    controllers: tuple[str, ...]
    salt_header: str | None = None
    """A header that a trusted proxy in front sets to the caller's cache salt."""
    prefill_timeout_s: float = 120.0
    metrics: str | None = None
    tls: Path | None = None
    """For the link to the controllers."""
