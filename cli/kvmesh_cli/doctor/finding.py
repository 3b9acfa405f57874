"""The outcome of a check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "warn", "fail"]
    """A failure costs hits now. A warning may cost speed, or be meant."""
    detail: str
    fix: str = ""
