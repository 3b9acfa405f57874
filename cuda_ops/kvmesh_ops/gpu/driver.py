"""The CUDA driver: its errors as exceptions, and its devices by UUID, since containers number them differently."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from cuda.bindings import driver as cuda


def call(name: str, *arguments: object) -> Any:
    """Every driver call goes through here. Returns the call's first output, if it has one."""
    try:
        status, *outputs = getattr(cuda, name)(*arguments)
    except RuntimeError as error:  # no driver, or one too old for this call
        raise OSError(f"{name}: {error}") from error
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise OSError(f"{name}: {status.name}")
    return outputs[0] if outputs else None


@cache
def visible_uuids() -> tuple[str, ...]:
    """In the order in which this process, and so torch, numbers the GPUs."""
    call("cuInit", 0)
    # Before CUDA 13, only the second version tells the slices of one GPU apart.
    get_uuid = "cuDeviceGetUuid_v2" if hasattr(cuda, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    devices = [call("cuDeviceGet", ordinal) for ordinal in range(call("cuDeviceGetCount"))]
    return tuple(f"GPU-{uuid.UUID(bytes=bytes(call(get_uuid, device).bytes))}" for device in devices)


class Gpu:
    """One device, and the primary context that we share with torch."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.uuid = visible_uuids()[ordinal]
        self._device = call("cuDeviceGet", ordinal)
        self._context = call("cuDevicePrimaryCtxRetain", self._device)

    def attribute(self, name: str) -> int:
        return int(
            call("cuDeviceGetAttribute", getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._device)
        )

    @contextmanager
    def current(self) -> Iterator[None]:
        """Direct this thread's calls to this GPU, and leave the thread as it was."""
        call("cuCtxPushCurrent", self._context)
        try:
            # Or else our calls would spoil a CUDA graph that the engine is capturing on another thread.
            mode = call("cuThreadExchangeStreamCaptureMode", cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", mode)
        finally:
            call("cuCtxPopCurrent")

    def release(self, name: str, *arguments: object) -> None:
        """Give something back. That fails only in a context that has died, and it took the thing with it."""
        with suppress(OSError), self.current():
            call(name, *arguments)


@cache
def gpu_of(device: str) -> Gpu:
    if device not in visible_uuids():
        raise ValueError(f"this process cannot see {device}; it sees {', '.join(visible_uuids()) or 'no GPU'}")
    return Gpu(visible_uuids().index(device))
