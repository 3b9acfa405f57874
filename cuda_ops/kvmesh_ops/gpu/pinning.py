"""Letting GPUs reach host memory directly."""

from collections.abc import Callable
from functools import partial

from cuda.bindings import driver as cuda

from kvmesh_ops.gpu.driver import call, gpu_of


def pin(address: int, size_bytes: int, device: str) -> Callable[[], None]:
    """Pin for every GPU of the process, through the context of one. Returns what undoes it."""
    gpu = gpu_of(device)
    unpin = partial(gpu.release, "cuMemHostUnregister", address)
    with gpu.current():
        call(
            "cuMemHostRegister",
            address,
            size_bytes,
            cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP,
        )
        try:
            if int(call("cuMemHostGetDevicePointer", address, 0)) != address:
                raise OSError("this system's GPUs cannot reach pinned memory at its own address")
        except OSError:
            unpin()
            raise
    return unpin
