"""A CUDA driver over host memory, for machines with no GPU.

It holds its caller to the driver's documented rules, and does a stream's work only when that is waited for, so a
missing wait shows as wrong bytes. Kernels run in Triton's interpreter. It says nothing about speed.
"""

import ctypes
import ctypes.util
import itertools
import mmap
import os
import threading
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cuda.bindings import driver as cuda
from triton.runtime.interpreter import InterpretedFunction

from kvmesh_ops import layers, virtual_memory
from kvmesh_ops.descriptors import sealed_memory
from kvmesh_ops.gpu import driver, kernel, lanes, launcher

DEVICE = "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f"
GRAIN_BYTES = 2 << 20
NEED_NO_CONTEXT = ("cuInit", "cuDevice", "cuDriver", "cuCtxPush")
ATTRIBUTES = {"MAJOR": 9, "MINOR": 0, "COUNT": 2, "SUPPORTED": 1}


def address_of(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


class SimulatedGpu:
    def __init__(self):
        self.calls = Counter()
        self.failing = {}  # call name -> the CUresult that it gives
        self.batch_sizes = []
        self.reachable = {}  # address -> size, of each allocation that the GPU may touch
        self.pinned = set()
        self.handles = {}  # handle -> descriptor
        self.reserved = {}
        self.queued = defaultdict(list)
        self.corrupt = False
        self._objects = {}
        self._ids = itertools.count(1)
        self._thread = threading.local()
        self._running = threading.Lock()

    def install(self, monkeypatch):
        """From now on, every torch tensor is on this GPU."""
        has_driver = ctypes.util.find_library("cuda")
        for name in filter(lambda name: name.startswith("cu"), dir(self)):
            monkeypatch.setattr(cuda, name, self._entry(name, None if has_driver else getattr(cuda, name)))
        monkeypatch.delattr(cuda, "cuDeviceGetUuid_v2", raising=False)
        monkeypatch.setattr(layers, "_device_of", self._adopt)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
        monkeypatch.setattr(launcher, "compile_kernel", self._compile)
        self.forget()

    def forget(self):
        for cached in (driver.visible_uuids, driver.gpu_of, lanes.lane_for, launcher.launcher_for):
            cached.cache_clear()

    def _entry(self, name, binding):
        def call(*arguments):
            if binding:
                # The real binding converts its arguments before it finds that there is no driver.
                with pytest.raises(RuntimeError, match=r"driver library|libcuda"):
                    binding(*arguments)
            assert name.startswith(NEED_NO_CONTEXT) or getattr(self._thread, "depth", 0), f"{name} has no context"
            self.calls[name] += 1
            if name in self.failing:
                return self.failing[name], None
            output = getattr(self, name)(*arguments)
            return (cuda.CUresult.CUDA_SUCCESS,) if output is None else (cuda.CUresult.CUDA_SUCCESS, output)

        return call

    def _adopt(self, tensor):
        self.reachable[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return DEVICE

    def _compile(self, variant, capability):
        metadata = SimpleNamespace(num_warps=kernel.WARPS, shared=0, name="copy_pieces")
        return SimpleNamespace(metadata=metadata, asm={"cubin": str(self._keep(variant)).encode()})

    def _keep(self, thing):
        self._objects[number := next(self._ids)] = thing
        return number

    def _check_reach(self, address, size):
        allocations = self.reachable.copy().items()
        inside = any(start <= address and address + size <= start + length for start, length in allocations)
        assert inside, f"{size} bytes at {address:#x} do not lie within one allocation that the GPU can reach"

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self):
        return 13000

    def cuDeviceGetCount(self):
        return 1

    def cuDeviceGet(self, ordinal):
        return cuda.CUdevice(ordinal)

    def cuDeviceGetUuid(self, device):
        identity = cuda.CUuuid()
        ctypes.memmove(identity.getPtr(), bytes(range(16)), 16)
        return identity

    def cuDeviceGetAttribute(self, attribute, device):
        return ATTRIBUTES[attribute.name.rpartition("_")[2]]

    def cuDevicePrimaryCtxRetain(self, device):
        return cuda.CUcontext(1)

    def cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def cuCtxPopCurrent(self):
        self._thread.depth -= 1
        return cuda.CUcontext(1)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return mode

    def cuStreamCreateWithPriority(self, flags, priority):
        assert flags == cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
        return cuda.CUstream(next(self._ids))

    def cuStreamSynchronize(self, stream):
        with self._running:
            for work in self.queued.pop(stream, ()):
                work()

    def cuEventCreate(self, flags):
        assert flags & cuda.CUevent_flags.CU_EVENT_BLOCKING_SYNC
        return cuda.CUevent(next(self._ids))

    def cuEventRecord(self, event, stream):
        self._objects[int(event)] = stream

    def cuEventSynchronize(self, event):
        self.cuStreamSynchronize(self._objects[int(event)])

    def cuEventDestroy(self, event):
        self._objects.pop(int(event), None)

    def cuMemHostAlloc(self, size, flags):
        self._keep(memory := mmap.mmap(-1, size))
        self.reachable[address_of(memory)] = size
        return address_of(memory)

    def cuMemAlloc(self, size):
        return cuda.CUdeviceptr(self.cuMemHostAlloc(size, 0))

    def cuMemHostRegister(self, address, size, flags):
        assert address not in self.pinned and flags & cuda.CU_MEMHOSTREGISTER_DEVICEMAP
        self.pinned.add(address)
        self.reachable[address] = size

    def cuMemHostGetDevicePointer(self, address, flags):
        return cuda.CUdeviceptr(address)

    def cuMemHostUnregister(self, address):
        self.pinned.remove(address)
        del self.reachable[address]

    def cuMemGetAllocationGranularity(self, properties, option):
        return GRAIN_BYTES

    def cuMemCreate(self, size, properties, flags):
        assert size % GRAIN_BYTES == 0
        assert properties.location.type == cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        with open(sealed_memory("simulated-gpu", size), "rb") as memory:
            return self.cuMemImportFromShareableHandle(memory.fileno(), properties.requestedHandleTypes)

    def cuMemImportFromShareableHandle(self, fd, kind):
        assert kind == cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self.handles[handle := next(self._ids)] = os.dup(fd)
        return cuda.CUmemGenericAllocationHandle(handle)

    def cuMemExportToShareableHandle(self, handle, kind, flags):
        return os.dup(self.handles[int(handle)])

    def cuMemRelease(self, handle):
        os.close(self.handles.pop(int(handle)))

    def cuMemAddressReserve(self, size, alignment, hint, flags):
        memory = mmap.mmap(-1, size)
        self.reserved[address_of(memory)] = memory
        return cuda.CUdeviceptr(address_of(memory))

    def cuMemMap(self, address, size, offset, handle, flags):
        fd = self.handles[int(handle)]
        assert offset == 0 and size == len(self.reserved[address]) == os.fstat(fd).st_size
        virtual_memory._map(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | 0x10, fd)

    def cuMemSetAccess(self, address, size, descriptions, count):
        assert descriptions[0].flags == cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self.reachable[address] = size

    def cuMemUnmap(self, address, size):
        self.reachable.pop(address, None)

    def cuMemAddressFree(self, address, size):
        assert address not in self.reachable
        self.reserved.pop(address).close()

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._check_reach(target, size)
        staged = ctypes.string_at(source, size)
        self.queued[stream].append(lambda: ctypes.memmove(target, staged, size))

    def cuMemcpyBatchAsync(self, targets, sources, sizes, count, attributes, starts, attribute_count, stream):
        assert stream and count == len(sizes) >= attribute_count == len(attributes) and starts[0] == 0
        self.batch_sizes += sizes
        for target, source, size in zip(map(int, targets), map(int, sources), sizes, strict=True):
            self._check_reach(target, size)
            self._check_reach(source, size)
            self.queued[stream].append(lambda copy=(target, source, size): ctypes.memmove(*copy))

    def cuModuleLoadData(self, image):
        return cuda.CUmodule(int(image))

    def cuModuleGetFunction(self, module, name):
        return cuda.CUfunction(int(module))

    def cuLaunchKernel(self, function, programs, *rest):
        stream, ((table_address, *_), _), _ = rest[-3:]
        self.queued[stream].append(lambda: self._run(self._objects[int(function)], programs, table_address))

    def _run(self, variant, programs, table_address):
        table = virtual_memory.view(table_address, [self.reachable[table_address]]).view(np.int64)
        _, slots, tiles_per_extent, tiles, extents_at = table[:5]
        extents = table[extents_at:][: tiles // tiles_per_extent * (5 + slots)].reshape(-1, 5 + slots)
        for address, start, stop in extents[:, :3].tolist():
            self._check_reach(address, stop - start)
        InterpretedFunction(kernel.copy_pieces.fn)[(programs,)](table_address, **variant.constants)
        if self.corrupt and table[0]:
            virtual_memory.view(int(extents[0, 0]), [1])[0] ^= 1
