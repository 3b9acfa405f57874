"""The client's end of a session's socket. Sending never blocks, and wakes no thread while the socket has room."""

import socket
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from kvmesh.link.threads import Workers
from kvmesh_api.batches import take_batch
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_api.wire import framed, take_message

_RECEIVE_BYTES = 1 << 16
_LAST_SEND_S = 1.0


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.unsent: deque[pb.Call] = deque()
        self._socket = connection
        connection.settimeout(None)  # whatever the engine's default is
        self._turn = threading.Lock()  # Whoever has it sends for all.
        self._patient = Workers(1, "kvmesh-calls")

    def send(self, call: pb.Call) -> None:
        self.unsent.append(call)
        self._flush()

    def replies(self) -> Iterator[pb.Reply]:
        """Ends when either side hangs up."""
        received = bytearray()
        with suppress(OSError):
            while data := self._socket.recv(_RECEIVE_BYTES):
                received += data
                while (message := take_message(received)) is not None:
                    yield from pb.Replies.FromString(message).replies

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Call this once `replies` has ended."""
        self.hang_up()
        self._patient.close()
        self._patient.join()
        self._turn.acquire(timeout=_LAST_SEND_S)  # A send must not reach another file that gets this descriptor.
        self._socket.close()

    def disown(self) -> None:
        """In a forked child: let go of the parent's connection without a word."""
        self._socket.close()

    def _flush(self) -> None:
        while self.unsent and self._turn.acquire(blocking=False):
            try:
                if rest := self._send_what_fits():
                    if self._patient.submit(partial(self._send_rest, rest)):
                        return  # The turn goes with it.
                    self.hang_up()
            except OSError:
                self.hang_up()
            except BaseException:  # An interrupt. Nothing may follow half a message.
                self.hang_up()
                self._turn.release()
                raise
            self._turn.release()

    def _send_what_fits(self) -> bytes:
        data = framed(pb.Calls(calls=take_batch(self.unsent))) if self.unsent else b""
        try:
            return data[self._socket.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            return data

    def _send_rest(self, rest: bytes) -> None:
        try:
            self._socket.sendall(rest, socket.MSG_NOSIGNAL)
        except OSError:
            self.hang_up()
        self._turn.release()
        self._flush()
