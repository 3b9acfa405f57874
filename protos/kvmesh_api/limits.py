"""The bounds and deadlines that every part agrees on."""

from kvmesh_api.errors import InvalidRequest

PROTOCOL = 1
OLDEST_PROTOCOL = 1

MAX_TOKENS = 1 << 22
MAX_CHUNKS = 1 << 18
MAX_NAME_BYTES = 1024
MAX_MESSAGE_BYTES = 16 << 20
MAX_SHARDS = 1024
MAX_GROUPS = 64
MAX_KEYS = 1 << 19  # chunks x shards x groups, in one request

CHUNK_TOKENS = 256
TICKET_BYTES = 16
MAX_CALLS = 256  # in one message of a session

LOOKUP_DEADLINE_S = 1.0
TRANSFER_DEADLINE_S = 5.0
LEASE_S = 10.0
MAX_TTL_S = 30 * 86400.0


def check_name(what: str, value: object, *, required: bool = False) -> bytes:
    """Return a name or salt as UTF-8. Errors never quote it, since a salt is a secret."""
    if not isinstance(value, str):
        raise InvalidRequest(f"{what} must be a string, not {type(value).__name__}")
    try:
        encoded = value.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{what} is not valid Unicode") from None
    if len(encoded) > MAX_NAME_BYTES:
        raise InvalidRequest(f"{what} is {len(encoded)} bytes long; the limit is {MAX_NAME_BYTES}")
    if required and not encoded:
        raise InvalidRequest(f"{what} must not be empty")
    return encoded


def check_key_count(chunks: int, namespaces: int) -> None:
    if chunks > MAX_CHUNKS or chunks * namespaces > MAX_KEYS:
        raise InvalidRequest(
            f"the request names {chunks} chunks in each of {namespaces} shards and layer groups; "
            f"the limits are {MAX_CHUNKS} chunks, and {MAX_KEYS} in all"
        )


def check_seconds(what: str, value: float, default_s: float) -> float:
    """Return a duration from a request, in which 0 stands for the default."""
    if not 0 <= value <= MAX_TTL_S:
        raise InvalidRequest(f"{what} is {value}; give 0 to {MAX_TTL_S:.0f} seconds")
    return value or default_s


def check_protocol(party: str, oldest: int, newest: int | None = None) -> None:
    """Refuse a party that speaks only versions `oldest` to `newest`, unless it is a release away from ours."""
    newest = oldest if newest is None else newest
    if newest < OLDEST_PROTOCOL or oldest > PROTOCOL + 1:
        raise InvalidRequest(
            f"{party} speaks protocol version {newest} and this side speaks {PROTOCOL}; "
            "upgrade the older one, one release at a time"
        )
