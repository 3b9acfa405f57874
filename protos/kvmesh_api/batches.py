"""Packs a session's waiting calls or replies into messages, since a message costs far more than what it carries."""

from collections import deque
from typing import TypeVar

from google.protobuf.message import Message

from kvmesh_api.limits import MAX_CALLS, MAX_MESSAGE_BYTES

_Item = TypeVar("_Item", bound=Message)


def take_batch(waiting: deque[_Item]) -> list[_Item]:
    """Remove and return the first item, and as many more as fit one message."""
    batch = [waiting.popleft()]
    room = MAX_MESSAGE_BYTES // 2 - batch[0].ByteSize() if waiting else 0
    while waiting and len(batch) < MAX_CALLS and (room := room - waiting[0].ByteSize()) >= 0:
        batch.append(waiting.popleft())
    return batch
