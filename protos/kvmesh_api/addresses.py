"""Network addresses, written HOST:PORT."""

import ipaddress
import re

from kvmesh_api.errors import InvalidRequest

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]{2,45})\]|(?P<name>\w[\w.-]{0,252})):(?P<port>\d{1,5})", re.A | re.I)


def split_address(address: str) -> tuple[str, int]:
    """The host, without brackets, and the port."""
    match = _ADDRESS.fullmatch(address)
    if not match or int(match["port"]) > 65535 or (match["ipv6"] and not _ip(match["ipv6"])):
        raise InvalidRequest(f"{address[:300]!r} is not an address; write HOST:PORT, as in 10.0.0.1:7400 or [::1]:7400")
    return match["ipv6"] or match["name"], int(match["port"])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_addresses(text: str) -> tuple[str, ...]:
    """The distinct addresses of a comma-separated list."""
    parts = filter(None, map(str.strip, text.split(",")))
    return tuple(dict.fromkeys(join_address(*split_address(part)) for part in parts))


def is_loopback(host: str) -> bool:
    """Whether a host is surely this machine. Names are not looked up, since the answer could change."""
    ip = _ip(host)
    return ip.is_loopback if ip else host.lower() == "localhost"


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
