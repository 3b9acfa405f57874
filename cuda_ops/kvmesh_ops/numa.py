"""Placing host memory on the sockets that have GPUs."""

import ctypes
import platform
from collections.abc import Collection
from pathlib import Path

_SYS_MBIND = {"x86_64": 237, "aarch64": 235}
_MPOL_PREFERRED = 1
_MPOL_INTERLEAVE = 3
_MASK_BITS = 1024


def gpu_numa_nodes(driver: Path = Path("/sys/bus/pci/drivers/nvidia")) -> set[int]:
    """Read from sysfs, so that a node without a GPU tier never loads CUDA."""
    return {int(path.read_text()) for path in driver.glob("*/numa_node")} - {-1}


def prefer(address: int, size_bytes: int, numa_nodes: Collection[int]) -> bool:
    """Ask that untouched memory come from these NUMA nodes, evenly, while they have any. A sandbox may refuse."""
    if not numa_nodes or platform.machine() not in _SYS_MBIND:
        return False
    mode = _MPOL_PREFERRED if len(numa_nodes) == 1 else _MPOL_INTERLEAVE
    mask = sum(1 << node for node in numa_nodes).to_bytes(_MASK_BITS // 8, "little")
    word = ctypes.c_ulong
    call = word(_SYS_MBIND[platform.machine()])
    return not ctypes.CDLL(None).syscall(call, word(address), word(size_bytes), word(mode), mask, word(_MASK_BITS), 0)
