"""What travels on a TCP data connection.

The receiver greets. Then the holder sends frames, each a header and the bytes of consecutive chunks, and the
receiver acknowledges each one. At anything unexpected, either side closes the connection.
"""

import socket
import ssl
import struct

from kvmesh_serving.streams import has_role

GREETING = b"kvmesh-1"
TOKEN_BYTES = 16
HEADER = struct.Struct(f"<{TOKEN_BYTES}sII")
"""The fetch's token, the position of the first chunk in it, and the number of chunks."""
ACKNOWLEDGEMENT = b"\x06"

IDLE_S = 120.0
"""The receiver closes a connection that has carried nothing for this long."""


def receive_into(connection: socket.socket, view: memoryview) -> None:
    while view:
        received = connection.recv_into(view)
        if not received:
            raise ConnectionError("the peer closed the connection")
        view = view[received:]


def receive(connection: socket.socket, size_bytes: int) -> bytes:
    buffer = bytearray(size_bytes)
    receive_into(connection, memoryview(buffer))
    return bytes(buffer)


def expect(connection: socket.socket, expected: bytes) -> None:
    if (received := receive(connection, len(expected))) != expected:
        raise ConnectionError(f"the peer sent {received!r} in place of {expected!r}")


def expect_node(connection: ssl.SSLSocket) -> None:
    if not has_role(connection, "node"):
        raise ConnectionError("the peer's certificate is not a node's")
