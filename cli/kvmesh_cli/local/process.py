"""One server process."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from kvmesh_api.admin import Admin
from kvmesh_api.errors import Unavailable

_TETHER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("tether.py")))
_START_DEADLINE_S = 90.0
_STOP_DEADLINE_S = 30.0

# To the kernel a child's parent is the thread that started it, so that thread must last as long as this process.
_parent_thread = ThreadPoolExecutor(1, "kvmesh-parent")


@dataclass(eq=False)
class Process:
    """A command that can be stopped, frozen and started again with the same flags and ports."""

    name: str
    command: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    log: Path
    ready_text: str
    """What it logs once it is ready."""
    address: str = ""
    metrics: str = ""
    socket: Path | None = None
    admin_tls: Path | None = None
    _child: "subprocess.Popen[bytes]" = field(init=False, repr=False)
    _log_offset: int = field(default=0, repr=False)

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def returncode(self) -> int | None:
        """None while it runs."""
        return self._child.poll()

    def admin(self, timeout: float = 60.0) -> Admin:
        return Admin(self.socket, controller=self.address, tls=self.admin_tls, timeout=timeout)

    def start(self, *, wait: bool = True) -> None:
        with self.log.open("ab") as log:
            self._log_offset = log.tell()
            self._child = _parent_thread.submit(
                lambda: subprocess.Popen(
                    [*_TETHER, str(os.getpid()), *self.command],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=self.env,
                    start_new_session=True,  # Ctrl-C is for the parent, which stops its children in order.
                )
            ).result()
        if wait:
            self.wait_ready()

    def wait_ready(self) -> None:
        # The log, unlike a port, can be read from outside the network namespace that a process may be in.
        deadline = time.monotonic() + _START_DEADLINE_S
        while self.ready_text not in self.output():
            if self.returncode is not None or time.monotonic() > deadline:
                self.kill()
                raise Unavailable(f"{self.name} did not start: {self.last_words()}")
            time.sleep(0.01)

    def output(self) -> str:
        """What it has logged since it was last started."""
        return self.log.read_bytes()[self._log_offset :].decode(errors="replace")

    def last_words(self) -> str:
        return self.output().strip().rpartition("\n")[2].removeprefix("error: ") or "it logged nothing"

    def stop(self) -> int:
        """Ask it to stop, kill it if it will not, and return its exit status."""
        self._child.terminate()
        self.thaw()
        try:
            return self._child.wait(_STOP_DEADLINE_S)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self) -> int:
        self._child.kill()
        return self._child.wait()

    def freeze(self) -> None:
        """Returns once every thread has stopped."""
        self._child.send_signal(signal.SIGSTOP)
        if self.returncode is None:
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self) -> None:
        self._child.send_signal(signal.SIGCONT)
