"""A client's view of one of its node's arenas."""

import logging
import os
import threading
import weakref
from contextlib import ExitStack

from kvmesh_ops import virtual_memory

_log = logging.getLogger(__name__)
_mappings: "weakref.WeakSet[Mapping]" = weakref.WeakSet()


class Mapping:
    """Takes over `fd`. `device` is "" for the host arena, and else the UUID of the GPU that the arena lies on."""

    def __init__(self, fd: int, size_bytes: int, segment_bytes: int, device: str = "") -> None:
        self.size_bytes = size_bytes
        self.segment_bytes = segment_bytes
        self.device = device
        self.on_gpu = device not in ("", "cpu")
        self.pinned_bytes = 0  # a GPU may touch this many leading bytes of host memory
        self._fd = fd
        self._address = 0
        self._undo = ExitStack()
        self._lock = threading.Lock()
        self._closed = False
        self._ready_bytes = 0
        self._populated_bytes = 0
        self._pin_for = ""
        self._pin_refused = False
        self._preparer: threading.Thread | None = None
        _mappings.add(self)
        if not self.on_gpu:
            self._map_host()

    @property
    def address(self) -> int:
        """A GPU's arena is mapped on first use, since that costs a context on a GPU that may be another engine's."""
        with self._lock:
            if self._closed:
                raise OSError("the arena is no longer mapped")
            if not self._address:
                from kvmesh_ops.gpu.driver import gpu_of
                from kvmesh_ops.gpu.exports import map_memory

                self._address = map_memory(gpu_of(self.device), self._fd, self.size_bytes, self._undo)
                self._close_fd()
            return self._address

    def prepare(self, ready_bytes: int, device: str) -> None:
        """In the background, make the leading `ready_bytes` quick for `device` to copy. Copies need not wait."""
        if self.on_gpu:
            return
        with self._lock:
            if self._closed:
                return
            self._ready_bytes = max(self._ready_bytes, min(ready_bytes, self.size_bytes))
            if device not in ("", "cpu"):
                self._pin_for = self._pin_for or device
            if self._preparer is None:
                self._preparer = threading.Thread(target=self._prepare, name="kvmesh-prepare", daemon=True)
                self._preparer.start()

    def wait_prepared(self) -> None:
        if preparer := self._preparer:
            preparer.join()

    def close(self) -> None:
        """Unpin and unmap. No copy may be running."""
        with self._lock:
            self._closed = True
        self.wait_prepared()
        with self._lock:
            self.pinned_bytes = 0
            self._close_fd()
            self._undo.close()

    def _map_host(self) -> None:
        try:
            if os.fstat(self._fd).st_size < self.size_bytes:
                raise ValueError(f"the arena is smaller than the {self.size_bytes} bytes that were announced")
            self._address = virtual_memory.map_shared(self._fd, self.size_bytes)
            self._undo.callback(virtual_memory.unmap, self._address, self.size_bytes)
        finally:
            self._close_fd()

    def _prepare(self) -> None:
        while True:
            with self._lock:
                to_pin = self._pin_for and not self._pin_refused and self.pinned_bytes < self._populated_bytes
                if self._closed or not (to_pin or self._populated_bytes < self._ready_bytes):
                    self._preparer = None
                    return
            if to_pin:
                self._pin_segment()
            else:
                self._populate_segment()

    def _populate_segment(self) -> None:
        length = self._segment_length(self._populated_bytes)
        try:
            virtual_memory.populate(self._address + self._populated_bytes, length)
        except OSError as error:
            _log.warning("the first copies to part of the cache will be slower: %s", error)
        self._populated_bytes += length

    def _pin_segment(self) -> None:
        length = self._segment_length(self.pinned_bytes)
        try:
            from kvmesh_ops.gpu.pinning import pin

            self._undo.callback(pin(self._address + self.pinned_bytes, length, self._pin_for))
            self.pinned_bytes += length
        except (ImportError, OSError, ValueError) as error:
            self._pin_refused = True
            _log.warning("only %d bytes of the cache are pinned, so the rest is slower: %s", self.pinned_bytes, error)

    def _segment_length(self, offset: int) -> int:
        return min(self.segment_bytes, self.size_bytes - offset)

    def _close_fd(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def _disown(self) -> None:
        """A forked child has neither the memory nor the threads, and other things may come to lie at the address."""
        self._lock = threading.Lock()
        self._closed = True
        self._preparer = None
        self._undo.pop_all()
        self._close_fd()


def _disown_all() -> None:
    for mapping in _mappings:
        mapping._disown()


os.register_at_fork(after_in_child=_disown_all)
