"""A session's messages on a plain socket, where a round trip takes a fraction of gRPC's. Each follows its length."""

import struct

from google.protobuf.message import Message

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import MAX_MESSAGE_BYTES

_LENGTH = struct.Struct("<I")


def framed(message: Message) -> bytes:
    data = message.SerializeToString()
    return _LENGTH.pack(len(data)) + data


def take_message(received: bytearray) -> bytes | None:
    """Remove and return the first message, if all of it has arrived."""
    if len(received) < _LENGTH.size:
        return None
    (size_bytes,) = _LENGTH.unpack_from(received)
    if size_bytes > MAX_MESSAGE_BYTES:
        raise InvalidRequest(f"a message has {size_bytes} bytes; the limit is {MAX_MESSAGE_BYTES}")
    if len(received) < (end := _LENGTH.size + size_bytes):
        return None
    message = bytes(received[_LENGTH.size : end])
    del received[:end]
    return message
