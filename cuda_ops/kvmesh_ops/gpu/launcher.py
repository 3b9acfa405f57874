"""Loading the kernel onto a GPU and starting it, through the driver, so that it runs on the stream that we name."""

import ctypes
from functools import cache

from kvmesh_ops.gpu.driver import Gpu, call
from kvmesh_ops.gpu.kernel import Variant, compile_kernel


class Launcher:
    def __init__(self, gpu: Gpu, variant: Variant) -> None:
        capability = 10 * gpu.attribute("COMPUTE_CAPABILITY_MAJOR") + gpu.attribute("COMPUTE_CAPABILITY_MINOR")
        kernel = compile_kernel(variant, capability)
        self._threads = 32 * kernel.metadata.num_warps
        self._shared_bytes = kernel.metadata.shared
        with gpu.current():
            module = call("cuModuleLoadData", kernel.asm["cubin"])
            self._function = call("cuModuleGetFunction", module, kernel.metadata.name.encode())

    def launch(self, table_address: int, programs: int, stream: int) -> None:
        # Triton appends up to two pointers to scratch memory, which this kernel does not use.
        arguments = ((table_address, 0, 0), (ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p))
        grid, block = (programs, 1, 1), (self._threads, 1, 1)
        call("cuLaunchKernel", self._function, *grid, *block, self._shared_bytes, stream, arguments, 0)


launcher_for = cache(Launcher)
