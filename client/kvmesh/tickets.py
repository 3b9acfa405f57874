"""Tickets for a hand-off: short strings that say where a prompt's KV is kept, and that fit only that prompt."""

import base64
import hashlib
import secrets
from collections.abc import Iterable

from google.protobuf.message import DecodeError

from kvmesh_api.addresses import split_address
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.hashes import HASH_BYTES, Prefix
from kvmesh_api.limits import MAX_SHARDS, TICKET_BYTES
from kvmesh_api.v1.cache_pb2 import HandOff, Ticket

_MAX_LENGTH = 1 << 16


def issue(prefix: Prefix, sources: Iterable[str]) -> str:
    ticket = Ticket(id=secrets.token_bytes(TICKET_BYTES), sources=_checked(sources))
    ticket.seal = _derive(b"seal", ticket, prefix)
    return base64.urlsafe_b64encode(ticket.SerializeToString()).decode()


def read(text: str) -> Ticket:
    try:
        ticket = Ticket.FromString(base64.urlsafe_b64decode(text) if len(text) <= _MAX_LENGTH else b"")
    except (TypeError, ValueError, DecodeError):
        ticket = Ticket()
    if len(ticket.id) != TICKET_BYTES:
        raise InvalidRequest("that is not a ticket; pass the string that publish() gave, unchanged")
    _checked(ticket.sources)
    return ticket


def redeem(text: str, prefix: Prefix) -> tuple[bytes, HandOff]:
    """The hashes of a hand-off's chunks, the partial one included, and what the node needs to know of it."""
    ticket = read(text)
    if not secrets.compare_digest(ticket.seal, _derive(b"seal", ticket, prefix)):
        raise InvalidRequest("the ticket is for another prompt; tokens, salt, adapter and media must all be the same")
    hand_off = HandOff(ticket=ticket.id, tail_tokens=prefix.tokens % prefix.chunk_tokens, sources=ticket.sources)
    return prefix.hashes + (_derive(b"tail", ticket, prefix) if hand_off.tail_tokens else b""), hand_off


def _derive(purpose: bytes, ticket: Ticket, prefix: Prefix) -> bytes:
    return hashlib.sha256(purpose + ticket.id + prefix.digest).digest()[:HASH_BYTES]


def _checked(sources: Iterable[str]) -> list[str]:
    """An empty address is a node that has no peers, and so the reader's own."""
    distinct = list(dict.fromkeys(sources))
    if len(distinct) > MAX_SHARDS:
        raise InvalidRequest(f"a ticket may name {MAX_SHARDS} nodes, not {len(distinct)}")
    for address in filter(None, distinct):
        split_address(address)
    return distinct
