"""Trying the GPU path on scratch memory before it is trusted with an engine's KV."""

import os
from contextlib import closing

import numpy as np
import torch

from kvmesh_ops.arena import Arena
from kvmesh_ops.gpu.copier import ENGINE_RUN_BYTES, GpuCopier
from kvmesh_ops.mapping import Mapping
from kvmesh_ops.planes import Planes, planes_of

_SOURCES, _TARGETS = [3, 0], [1, 2]


def proven_copier(planes: Planes) -> GpuCopier:
    try:
        copier = GpuCopier(planes)
        for pinned in (False, True):
            _round_trip(planes, copier, pinned)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"a trial copy on {planes.device} failed, so its KV cannot be cached: {error}") from error
    return copier


def _round_trip(planes: Planes, real: GpuCopier, pinned: bool) -> None:
    """With the same build of the kernel, and the same route over the link, as the real tensors will take."""
    run_bytes = min(max(layer.run_bytes for layer in planes.layers), ENGINE_RUN_BYTES)
    expected = np.random.default_rng(pinned).integers(256, size=(2, 4, run_bytes), dtype=np.uint8)
    scratch = torch.tensor(expected, device=planes.layers[0].tensor.device)
    copier = GpuCopier(planes_of([scratch], [1]), real.variant)
    copier.by_engines = real.by_engines
    chunk = expected[:, _SOURCES].tobytes()
    size_bytes = len(chunk) + -len(chunk) % os.sysconf("SC_PAGE_SIZE")
    extents = np.array([[0, 0, len(chunk)]])
    with (
        closing(Arena.create(size_bytes)) as arena,
        closing(Mapping(os.dup(arena.fd), size_bytes, size_bytes)) as mapping,
    ):
        if pinned:
            mapping.prepare(size_bytes, planes.device)
            mapping.wait_prepared()
        copier.mark().wait()
        copier.gather(mapping, np.array([_SOURCES]), extents)
        if arena.views([(0, len(chunk))])[0] != chunk:
            raise OSError("the bytes that reached host memory were not those on the GPU")
        copier.scatter(mapping, np.array([_TARGETS]), extents)
    expected[:, _TARGETS] = expected[:, _SOURCES]
    if not np.array_equal(scratch.cpu().numpy(), expected):
        raise OSError("the bytes that reached the GPU were not those in host memory")
