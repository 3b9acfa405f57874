"""Side streams, and waiting for a GPU without spinning or stopping the rest of it."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from cuda.bindings import driver as cuda

from kvmesh_ops.gpu.driver import Gpu, call

_SLEEPING_EVENT = int(cuda.CUevent_flags.CU_EVENT_BLOCKING_SYNC) | int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)


class GpuMark:
    """The work that has been queued on a stream so far."""

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self._gpu = gpu
        with gpu.current():
            self._event = call("cuEventCreate", _SLEEPING_EVENT)
            weakref.finalize(self, gpu.release, "cuEventDestroy", self._event).atexit = False
            call("cuEventRecord", self._event, stream)

    def wait(self) -> None:
        with self._gpu.current():
            call("cuEventSynchronize", self._event)


class SideStream:
    """Runs beside the engine's streams, the default one included. It lasts as long as the process."""

    def __init__(self, gpu: Gpu, urgent: bool) -> None:
        self._gpu = gpu
        self._lock = threading.Lock()
        with gpu.current():
            # Lower numbers run first, and the driver clamps them to what it has.
            flags = int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.handle = int(call("cuStreamCreateWithPriority", flags, -100 if urgent else 0))

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Have the stream to oneself. However the turn ends, nothing is in flight after it."""
        with self._lock, self._gpu.current():
            try:
                yield
            finally:
                self.drain()

    def drain(self) -> None:
        try:
            GpuMark(self._gpu, self.handle).wait()
        except OSError:
            call("cuStreamSynchronize", self.handle)  # spins, but needs nothing that could have run out
