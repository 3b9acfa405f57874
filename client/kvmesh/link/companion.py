"""The companion socket: the arenas and the session arrive over it, and its end says that our copies have ended."""

import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from kvmesh_api.errors import Unavailable
from kvmesh_api.limits import check_protocol
from kvmesh_api.sockets import GOODBYE, check_owner, companion_of
from kvmesh_api.v1.cache_pb2 import Hello
from kvmesh_ops.descriptors import own_process
from kvmesh_ops.mapping import Mapping

_MAX_HELLO_BYTES = 1 << 16
_MAX_FDS = 66


class Companion:
    """Raises Unavailable if no node answers, and InvalidRequest if the one that does is of a distant release."""

    def __init__(self, path: Path, timeout_s: float) -> None:
        self.mappings: list[Mapping] = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ExitStack() as undo:
            undo.callback(self.close)
            try:
                self._socket.settimeout(timeout_s)
                self._socket.connect(str(companion_of(path)))
                check_owner(path)
                self.hello, self.session = self._receive(path)
            except PermissionError:
                raise Unavailable(f"this user may not open {str(path)!r}; see the node's --socket-group") from None
            except (OSError, ValueError, DecodeError) as error:
                raise Unavailable(f"no node answers at {str(path)!r} ({error}); start one with `kvmesh node`") from None
            undo.pop_all()
        # With this the node can wait for the end of our whole process. Old kernels and sandboxes have no such thing.
        with suppress(OSError), open(own_process(), "rb", buffering=0) as process:
            socket.send_fds(self._socket, [b"process"], [process.fileno()], socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """No copy may be running, or start later."""
        with suppress(OSError):
            self._socket.send(GOODBYE, socket.MSG_NOSIGNAL)
        self._socket.close()
        for mapping in self.mappings:
            mapping.close()

    def disown(self) -> None:
        """In a forked child: let go of the parent's connection without a word."""
        self._socket.close()

    def _receive(self, path: Path) -> tuple[Hello, socket.socket]:
        message, fds, _, _ = socket.recv_fds(self._socket, _MAX_HELLO_BYTES, _MAX_FDS)
        try:
            if not message:
                raise ConnectionError("it has too many clients, or is stopping")
            hello = Hello.FromString(message)
            check_protocol(f"the node at {str(path)!r}", hello.oldest_protocol, hello.newest_protocol)
            if len(fds) != len(hello.arenas) + 1:
                raise OSError("its arenas did not arrive; is this process out of file descriptors?")
            for fd in fds:
                os.set_inheritable(fd, False)
            for arena in hello.arenas:
                self.mappings.append(Mapping(fds.pop(0), arena.size_bytes, arena.segment_bytes, arena.device))
            return hello, socket.socket(fileno=fds.pop())
        finally:
            for fd in fds:
                os.close(fd)
