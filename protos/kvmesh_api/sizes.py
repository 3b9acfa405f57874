"""Sizes in bytes, as people write them."""

import re

from kvmesh_api.errors import InvalidRequest

_PREFIXES = "KMGTP"
_SIZE = re.compile(r"(?P<whole>\d{0,20})(?:\.(?P<part>\d{1,20}))?\s*(?:(?P<prefix>[KMGTP])(?P<unit>iB|i|B|)|B|)", re.I)


def parse_size(text: str) -> int:
    """GB is 10**9 bytes; GiB, Gi and a bare G are 2**30. Case does not matter."""
    match = _SIZE.fullmatch(text.strip()) if text.isascii() else None
    if not match or not (match["whole"] or match["part"]) or (match["part"] and not match["prefix"]):
        raise InvalidRequest(f"{text[:100]!r} is not a size; write it like 8GiB, 8 GB, 1.5g or 4096")
    scale: int = 1
    if match["prefix"]:
        scale = (1000 if match["unit"].upper() == "B" else 1024) ** (_PREFIXES.index(match["prefix"].upper()) + 1)
    decimals = match["part"] or ""
    size_bytes: int = int(match["whole"] + decimals) * scale // 10 ** len(decimals)
    if size_bytes >= 1 << 63:
        raise InvalidRequest(f"the size {text.strip()!r} is too large; the limit is 2**63 - 1 bytes")
    return size_bytes


def format_size(size_bytes: int) -> str:
    """Rounded to a tenth of a binary unit."""
    value, unit = float(size_bytes), "B"
    for prefix in _PREFIXES:
        if round(value, 1) >= 1024:
            value, unit = value / 1024, f"{prefix}iB"
    return f"{value:.1f}".removesuffix(".0") + f" {unit}"
