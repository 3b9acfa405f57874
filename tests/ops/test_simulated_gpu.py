"""The GPU path with no GPU: the real kernel in Triton's interpreter, under a simulated driver."""

import gc
import os

import numpy as np
import pytest
import torch
from cuda.bindings.driver import CUresult

import kvmesh
from kvmesh_ops.arena import Arena
from kvmesh_ops.copier import copier_for
from kvmesh_ops.device_arena import gpu_arenas
from kvmesh_ops.gpu import lanes, tables
from kvmesh_ops.gpu.copier import GpuCopier
from kvmesh_ops.mapping import Mapping
from kvmesh_ops.planes import planes_of
from support.layouts import LAYOUTS, PAGE, check_copies, mapped_arena, tensors_in
from support.pages import Pages, prompt
from support.simulated_gpu import DEVICE, SimulatedGpu
from support.waiting import until

MIB = 1 << 20


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()
    gpu.install(monkeypatch)
    yield gpu
    gpu.forget()
    assert not any(gpu.queued.values())
    assert not (gpu.pinned or gpu.handles or gpu.reserved)
    assert gpu.calls["cuCtxPushCurrent"] == gpu.calls["cuCtxPopCurrent"]


def pin(mapping, planes):
    mapping.prepare(mapping.size_bytes, planes.device)
    mapping.wait_prepared()


def by_engines(planes):
    copier = GpuCopier(planes)
    copier.by_engines = True
    return copier


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_kernel_copies_every_layout_in_one_launch(gpu, layout):
    check_copies(layout, GpuCopier, prepare=pin)
    assert gpu.calls["cuLaunchKernel"] == 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_copy_engines_copy_every_layout_in_one_call(gpu, layout):
    check_copies(layout, by_engines, prepare=pin)
    assert gpu.calls["cuMemcpyBatchAsync"] == 3


@pytest.mark.parametrize("make_copier", [GpuCopier, by_engines])
@pytest.mark.parametrize("layout", ["mixed", "odd-bytes"])
def test_copies_are_staged_when_pinning_is_refused(gpu, monkeypatch, caplog, layout, make_copier):
    monkeypatch.setattr(lanes, "STAGING_BYTES", 3 * PAGE)
    gpu.failing["cuMemHostRegister"] = CUresult.CUDA_ERROR_OPERATING_SYSTEM
    check_copies(layout, make_copier, prepare=pin)
    assert caplog.text.count("CUDA_ERROR_OPERATING_SYSTEM") == 1


def test_only_announced_segments_are_pinned_and_the_rest_is_staged(gpu):
    tensor = torch.randint(256, (6, PAGE), dtype=torch.uint8)
    mapping, memory = mapped_arena(3 * PAGE, segment_bytes=PAGE)
    mapping.prepare(2 * PAGE, "cpu")
    mapping.prepare(2 * PAGE, DEVICE)
    mapping.wait_prepared()
    assert gpu.pinned == {mapping.address, mapping.address + PAGE}
    extents = np.array([[0, 0, PAGE], [0, PAGE, PAGE], [0, 2 * PAGE, PAGE]])
    GpuCopier(planes_of([tensor], [0])).gather(mapping, np.array([[4, 1, 2]]), extents)
    assert np.array_equal(memory, tensor[[4, 1, 2]].ravel())
    mapping.close()


def test_a_copy_too_long_for_one_table_takes_several(gpu, monkeypatch):
    monkeypatch.setattr(tables, "TABLE_BYTES", 8 * (5 + 3 * 5 + 2 * 8))
    check_copies("mla", GpuCopier, prepare=pin)
    assert gpu.calls["cuLaunchKernel"] > 3


def test_adjacent_runs_are_merged_but_not_across_allocations(gpu):
    memory = np.zeros((2, 4, 64), np.uint8)
    planes = planes_of([torch.from_numpy(half) for half in memory], [0, 0])
    mapping, _ = mapped_arena(PAGE)
    pin(mapping, planes)
    by_engines(planes).gather(mapping, np.array([[0, 1, 2, 3]]), np.array([[0, 0, 512]]))
    assert gpu.batch_sizes == [256, 256]
    mapping.close()


@pytest.mark.parametrize(("run_bytes", "route"), [(4096, "cuLaunchKernel"), (MIB, "cuMemcpyBatchAsync")])
def test_registering_proves_the_route_that_the_run_size_picks(gpu, run_bytes, route):
    tensor = torch.zeros(4, run_bytes, dtype=torch.uint8)
    copier_for(planes_of([tensor], [0]))
    assert gpu.calls[route] == gpu.calls["cuLaunchKernel"] + gpu.calls["cuMemcpyBatchAsync"] == 4
    assert not tensor.any()


def test_a_path_that_is_not_exact_is_refused(gpu):
    gpu.corrupt = True
    with pytest.raises(ValueError, match=f"trial copy on {DEVICE} failed.*not those on the GPU"):
        copier_for(planes_of([torch.zeros(4, 64)], [0]))


@pytest.mark.parametrize("name", ["cuLaunchKernel", "cuModuleLoadData", "cuMemHostAlloc"])
def test_a_failing_driver_call_is_named_and_leaves_nothing_in_flight(gpu, name):
    gpu.failing[name] = CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(ValueError, match=f"{name}: CUDA_ERROR_OUT_OF_MEMORY"):
        copier_for(planes_of([torch.zeros(4, 64)], [0]))


def test_a_mark_waits_for_the_callers_stream(gpu):
    tensor = torch.zeros(4, 64)
    copier = GpuCopier(planes_of([tensor], [0]))
    gpu.queued[0].append(lambda: tensor.fill_(1))
    copier.mark().wait()
    gc.collect()
    assert tensor.all()
    assert gpu.calls["cuEventDestroy"] == gpu.calls["cuEventCreate"]


def test_a_client_pins_its_nodes_arena_and_unpins_it_when_it_closes(gpu, node):
    pages, tokens = Pages(blocks=40), prompt(256)
    tensors = [torch.from_numpy(array.view(np.int64)) for array in pages.tensors]
    with kvmesh.connect(node.socket, timeout=20) as client:
        cache = client.register(tensors, model="simulated-gpu", weights="w", block_tokens=16, block_axis=1)
        until(lambda: gpu.pinned)
        launches = gpu.calls["cuLaunchKernel"]
        assert pages.store(cache, tokens) == pages.load(cache, tokens) == 256
        assert gpu.calls["cuLaunchKernel"] == launches + 2
    assert not gpu.pinned


def test_blocks_are_read_as_on_a_cpu(gpu):
    tensors, axes = tensors_in("heads-outside-blocks")
    on_cpu = copier_for(planes_of([tensor.numpy() for tensor in tensors], axes))
    assert np.array_equal(GpuCopier(planes_of(tensors, axes)).read_blocks(1, [5, 2]), on_cpu.read_blocks(1, [5, 2]))


def test_a_client_loads_what_the_node_put_in_the_gpu_tier(gpu):
    chunk = np.random.default_rng(0).bytes(3 * PAGE)
    host = Arena.create(MIB)
    first, second = host.views([(8 * PAGE, PAGE), (0, 2 * PAGE)])
    first[:], second[:] = chunk[:PAGE], chunk[PAGE:]
    (arena,) = gpu_arenas(5 * MIB)
    assert (arena.device, arena.size_bytes) == (DEVICE, 4 * MIB)
    arena.fill(host, [(8 * PAGE, PAGE), (0, 2 * PAGE)], [(MIB, 2 * PAGE), (0, PAGE)])
    with pytest.raises(ValueError, match="outside"):
        arena.fill(host, [(0, PAGE)], [(4 * MIB, PAGE)])

    imports = gpu.calls["cuMemImportFromShareableHandle"]
    mapping, elsewhere = (Mapping(os.dup(arena.fd), arena.size_bytes, MIB, name) for name in (DEVICE, "GPU-other"))
    mapping.prepare(arena.size_bytes, DEVICE)
    assert gpu.calls["cuMemImportFromShareableHandle"] == imports
    arena.close()
    tensor = torch.zeros(3, PAGE, dtype=torch.uint8)
    copier = GpuCopier(planes_of([tensor], [0]))
    copy = np.array([[2, 0, 1]]), np.array([[0, MIB, 2 * PAGE], [0, 0, PAGE]])
    copier.scatter(mapping, *copy)
    assert tensor[[2, 0, 1]].numpy().tobytes() == chunk
    with pytest.raises(ValueError, match="GPU-other"):
        copier.scatter(elsewhere, *copy)
    for each in (mapping, elsewhere, host):
        each.close()


@pytest.mark.parametrize(
    ("name", "advice"),
    [("cuInit", "leave out --gpu-memory"), ("cuMemCreate", "let engines take less"), ("cuMemSetAccess", "cannot take")],
)
def test_a_gpu_tier_that_cannot_be_had_says_what_to_do(gpu, name, advice):
    gpu.failing[name] = CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(ValueError, match=advice):
        gpu_arenas(4 * MIB)
