"""GPU memory that one process makes and others map through a descriptor. It is freed when the last lets go."""

import os
from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver as cuda

from kvmesh_ops.gpu.driver import Gpu, call

_BY_DESCRIPTOR = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def export_memory(gpu: Gpu, size_bytes: int) -> tuple[int, int]:
    """Returns a descriptor, and the size rounded down to what the GPU can allocate."""
    if not gpu.attribute("HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED"):
        raise OSError("it cannot share memory through a file descriptor")
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _BY_DESCRIPTOR
    _locate(properties.location, gpu)
    with gpu.current():
        least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        grain_bytes = call("cuMemGetAllocationGranularity", properties, least)
        if size_bytes < grain_bytes:
            raise OSError(f"it allocates no less than {grain_bytes} bytes")
        size_bytes -= size_bytes % grain_bytes
        handle = call("cuMemCreate", size_bytes, properties, 0)
        try:
            fd = int(call("cuMemExportToShareableHandle", handle, _BY_DESCRIPTOR, 0))
        finally:
            gpu.release("cuMemRelease", handle)
    os.set_inheritable(fd, False)
    return fd, size_bytes


def map_memory(gpu: Gpu, fd: int, size_bytes: int, undo: ExitStack) -> int:
    """Returns the address, and leaves the unmapping on `undo`. The descriptor stays the caller's."""
    access = cuda.CUmemAccessDesc()
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _locate(access.location, gpu)
    with gpu.current(), ExitStack() as steps:
        handle = call("cuMemImportFromShareableHandle", fd, _BY_DESCRIPTOR)
        steps.callback(gpu.release, "cuMemRelease", handle)
        address = int(call("cuMemAddressReserve", size_bytes, 0, 0, 0))
        steps.callback(gpu.release, "cuMemAddressFree", address, size_bytes)
        call("cuMemMap", address, size_bytes, 0, handle, 0)
        steps.callback(gpu.release, "cuMemUnmap", address, size_bytes)
        call("cuMemSetAccess", address, size_bytes, [access], 1)
        undo.enter_context(steps.pop_all())
    return address


def _locate(location: Any, gpu: Gpu) -> None:
    location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = gpu.ordinal
