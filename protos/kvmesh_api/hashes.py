"""Prefix hashes: one running SHA-256 over salt, adapter, media and tokens, sampled at each chunk's end.

Tokens enter as little-endian 32-bit words below 2**31. All else enters as a record that starts with a word
above that and gives its own length, so no two different inputs make the same bytes.
"""

import array
import copy
import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from types import UnionType
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import MAX_CHUNKS, MAX_TOKENS, check_name

HASH_BYTES = 16
TENANT_BYTES = 8

_TOKEN_LIMIT = 1 << 31
_SALT, _ADAPTER, _MEDIA, _FOREIGN = range(_TOKEN_LIMIT, _TOKEN_LIMIT + 4)

Tokens: TypeAlias = Sequence[int] | npt.NDArray[Any] | Any
"""A list, a NumPy array or a tensor of token ids."""


class Media(NamedTuple):
    """An image, sound or video whose placeholder tokens start at `offset`. `identity` digests its contents."""

    offset: int
    identity: str


@dataclass(frozen=True, slots=True)
class Prefix:
    """Hashed tokens. It can be pickled, and passed wherever tokens are."""

    hashes: bytes
    """One for each whole chunk."""
    tenant: bytes
    chunk_tokens: int
    tokens: int
    digest: bytes
    """The hash of all the tokens, those past the last whole chunk included."""

    @property
    def chunks(self) -> int:
        return len(self.hashes) // HASH_BYTES

    def head(self, tokens: int) -> "Prefix":
        """The whole chunks within the first `tokens`."""
        chunks = min(max(tokens, 0) // self.chunk_tokens, self.chunks)
        hashes = self.hashes[: chunks * HASH_BYTES]
        return Prefix(hashes, self.tenant, self.chunk_tokens, chunks * self.chunk_tokens, hashes[-HASH_BYTES:])


class HashChain:
    """Hashes a sequence as it grows. The hash at a position does not depend on `chunk_tokens`."""

    def __init__(self, chunk_tokens: int, *, salt: str = "", adapter: str = "", media: Iterable[Media] = ()) -> None:
        if not isinstance(chunk_tokens, int | np.integer) or chunk_tokens < 1:
            raise InvalidRequest(f"chunk_tokens is {chunk_tokens!r}; give a whole number above 0")
        self.chunk_tokens = chunk_tokens
        self.tokens = 0
        self._tenant = tenant_of(salt)
        self._sha = _seeded(salt, adapter)
        self._hashes: list[bytes] = []
        self._media = sorted(map(_placed, listed("media", media, tuple | list)), reverse=True)

    def extend(self, tokens: Tokens) -> Self:
        words = as_tokens(tokens)
        if self.tokens + len(words) > MAX_TOKENS:
            raise InvalidRequest(f"{self.tokens + len(words)} tokens are more than the limit of {MAX_TOKENS}")
        data = words.data.cast("B") if len(words) else memoryview(b"")
        while self._media and self._media[-1][0] < self.tokens + len(data) // 4:
            offset, identity = self._media.pop()
            before = 4 * (offset - self.tokens)
            self._feed(data[:before])
            self._sha.update(_record(_MEDIA, identity))
            data = data[before:]
        self._feed(data)
        return self

    def digest(self) -> bytes:
        """The hash of everything so far."""
        return self._sha.digest()[:HASH_BYTES]

    def prefix(self) -> Prefix:
        return Prefix(b"".join(self._hashes), self._tenant, self.chunk_tokens, self.tokens, self.digest())

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._sha, twin._hashes, twin._media = self._sha.copy(), self._hashes.copy(), self._media.copy()
        return twin

    def _feed(self, data: memoryview) -> None:
        update, digest, append = self._sha.update, self._sha.digest, self._hashes.append
        start, step = 0, 4 * self.chunk_tokens
        for end in range(step - 4 * self.tokens % step, len(data) + 1, step):
            update(data[start:end])
            append(digest()[:HASH_BYTES])
            start = end
        update(data[start:])
        self.tokens += len(data) // 4


def hash_tokens(
    tokens: Tokens, chunk_tokens: int, *, salt: str = "", adapter: str = "", media: Iterable[Media] = ()
) -> Prefix:
    return HashChain(chunk_tokens, salt=salt, adapter=adapter, media=media).extend(tokens).prefix()


def adopt_hashes(hashes: Sequence[bytes | str], chunk_tokens: int, *, salt: str = "", adapter: str = "") -> Prefix:
    """Turn an engine's own hashes, each naming a chunk and all before it, into prefix hashes."""
    hashes = listed("hashes", hashes, str | bytes)
    if len(hashes) * chunk_tokens > MAX_TOKENS:
        raise InvalidRequest(f"{len(hashes)} hashes stand for more than the limit of {MAX_TOKENS} tokens")
    seed, ours = _seeded(salt, adapter), []
    for one in hashes:
        sha = seed.copy()
        sha.update(_record(_FOREIGN, check_name("a hash", one) if isinstance(one, str) else one))
        ours.append(sha.digest()[:HASH_BYTES])
    packed = b"".join(ours)
    return Prefix(packed, tenant_of(salt), chunk_tokens, len(ours) * chunk_tokens, packed[-HASH_BYTES:])


def tenant_of(salt: str) -> bytes:
    """The tag that a salt's chunks carry, so that they can be counted and deleted."""
    return hashlib.sha256(b"kvmesh tenant " + check_name("salt", salt)).digest()[:TENANT_BYTES]


def count_hashes(packed: bytes) -> int:
    """Check the hashes of a message."""
    count, rest = divmod(len(packed), HASH_BYTES)
    if rest or count > MAX_CHUNKS:
        raise InvalidRequest(f"hashes has {len(packed)} bytes; give up to {MAX_CHUNKS} hashes of {HASH_BYTES} each")
    return count


def split_hashes(packed: bytes) -> list[bytes]:
    hashes: list[bytes] = np.frombuffer(packed, f"V{HASH_BYTES}", count_hashes(packed)).tolist()
    return hashes


def as_tokens(tokens: Tokens) -> npt.NDArray[np.uint32]:
    """Check token ids, and pack them. Errors give a position and never a valid token."""
    tokens = off_torch("tokens", tokens)
    if isinstance(tokens, str | bytes | Set | Mapping) or not hasattr(tokens, "__len__"):
        raise InvalidRequest(f"tokens must be a list, array or tensor of ids, not {type(tokens).__name__}")
    if isinstance(tokens, np.ndarray) and tokens.ndim != 1:
        raise InvalidRequest(f"tokens must have one dimension, not the shape {tokens.shape}")
    if len(tokens) > MAX_TOKENS:
        raise InvalidRequest(f"{len(tokens)} tokens are more than the limit of {MAX_TOKENS}")
    if not len(tokens):
        return np.empty(0, "<u4")
    ids = tokens if isinstance(tokens, np.ndarray) else _packed(tokens)
    if ids.dtype.kind not in "iu":
        raise InvalidRequest(f"tokens must be integers, not {ids.dtype}")
    if ids.max() >= _TOKEN_LIMIT or (ids.dtype.kind == "i" and ids.min() < 0):
        raise _out_of_range(ids.tolist())
    return np.ascontiguousarray(ids, "<u4")


def listed(what: str, items: Any, kind: type | UnionType) -> list[Any]:
    """Check a list or an iterator that a caller gave, and copy it."""
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise InvalidRequest(f"{what} must be a list, not {type(items).__name__}")
    checked = list(items)
    for item in checked:
        if not isinstance(item, kind):
            wanted = getattr(kind, "__name__", kind)
            raise InvalidRequest(f"each of the {what} must be {wanted}, not {type(item).__name__}")
    return checked


def off_torch(what: str, integers: Any) -> Any:
    """A tensor of integers as a NumPy array. Anything else is returned as it is."""
    if not hasattr(integers, "detach"):
        return integers
    if integers.is_floating_point():
        raise InvalidRequest(f"{what} must be integers, not {integers.dtype}")
    return integers.detach().cpu().numpy()


def _packed(tokens: Sequence[int]) -> npt.NDArray[np.uint32]:
    words = array.array("I")
    try:
        words.fromlist(tokens if isinstance(tokens, list) else list(tokens))
    except TypeError as error:
        raise InvalidRequest(f"tokens must be integers: {error}") from None
    except OverflowError:
        raise _out_of_range(tokens) from None
    return np.frombuffer(words, np.uint32)


def _out_of_range(tokens: Sequence[int]) -> InvalidRequest:
    position, token = next(pair for pair in enumerate(tokens) if not 0 <= pair[1] < _TOKEN_LIMIT)
    return InvalidRequest(f"token {token} at position {position} is negative or too large; ids are 0 to 2**31 - 1")


def _placed(item: Sequence[Any]) -> tuple[int, bytes]:
    if len(item) != len(Media._fields):
        raise InvalidRequest("media must be a list of kvmesh.Media(offset, identity)")
    offset, identity = item
    if not isinstance(offset, int | np.integer) or offset < 0:
        raise InvalidRequest(f"media offset {offset!r} must be a token's position")
    return int(offset), check_name("media identity", identity)


def _seeded(salt: str, adapter: str) -> "hashlib._Hash":
    return hashlib.sha256(_record(_SALT, check_name("salt", salt)) + _record(_ADAPTER, check_name("adapter", adapter)))


def _record(tag: int, data: bytes) -> bytes:
    return struct.pack("<II", tag, len(data)) + data
