"""The cases of the CPU copy and the simulated driver, on a real GPU."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvmesh_ops.arena import Arena
from kvmesh_ops.copier import copier_for
from kvmesh_ops.device_arena import gpu_arenas
from kvmesh_ops.mapping import Mapping
from kvmesh_ops.planes import planes_of
from support.gpu_pages import DELAY_CYCLES
from support.layouts import LAYOUTS, check_copies, mapped_arena, tensors_in

MIB = 1 << 20


def pin(mapping, planes):
    mapping.prepare(mapping.size_bytes, planes.device)
    mapping.wait_prepared()
    assert mapping.pinned_bytes == mapping.size_bytes


@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "staged"])
@pytest.mark.parametrize("by_engines", [False, True], ids=["kernel", "engines"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_copied_exactly(layout, by_engines, pinned):
    def make_copier(planes):
        copier = copier_for(planes)
        copier.by_engines = by_engines
        torch.cuda.synchronize()
        return copier

    check_copies(layout, make_copier, "cuda", pin if pinned else lambda *_: None)


def test_blocks_are_read_as_on_a_cpu():
    on_gpu, on_cpu = (copier_for(planes_of(*tensors_in("mla", device))) for device in ("cuda", "cpu"))
    assert np.array_equal(on_gpu.read_blocks(1, [5, 2]), on_cpu.read_blocks(1, [5, 2]))


@pytest.fixture
def rig():
    """64 MiB of random pages, and a copy of half of them to an arena of several pinned segments."""
    tensor = torch.randint(256, (2048, 32768), dtype=torch.uint8, device="cuda")
    planes = planes_of([tensor], [0])
    copier = copier_for(planes)
    mapping, memory = mapped_arena(32 * MIB, segment_bytes=4 * MIB)
    pin(mapping, planes)
    extents = np.array([[row, row * 4 * MIB, 4 * MIB] for row in range(8)])
    yield tensor, copier, mapping, memory, np.arange(1024).reshape(8, -1), extents
    mapping.close()


@pytest.mark.parametrize("by_engines", [False, True], ids=["kernel", "engines"])
def test_a_load_and_a_store_end_while_the_engines_stream_is_busy(rig, by_engines):
    tensor, copier, mapping, memory, blocks, extents = rig
    copier.by_engines = by_engines
    memory[16 * MIB :] = 7
    expected = tensor[:512].cpu().numpy().ravel()
    torch.cuda._sleep(3 * DELAY_CYCLES)
    with ThreadPoolExecutor(2) as pool:
        copies = [pool.submit(copier.gather, mapping, blocks, extents[:4])]
        copies.append(pool.submit(copier.scatter, mapping, blocks, extents[4:]))
    assert not torch.cuda.current_stream().query(), "a copy waited for the whole GPU"
    assert not any(copy.exception() for copy in copies)
    assert np.array_equal(memory[: 16 * MIB], expected)
    assert (tensor[512:1024] == 7).all()


def test_pinning_and_copying_do_not_spoil_a_graph_capture(rig):
    tensor, copier, mapping, _, blocks, extents = rig
    other, _ = mapped_arena(8 * MIB)
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    planes = planes_of([tensor], [0])
    counter += 1
    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as pool:
        counter += 1
        pin(other, planes)
        pool.submit(copier.gather, mapping, blocks, extents).result()
    graph.replay()
    assert counter.item() == 2
    other.close()


def test_the_gpu_tier_gives_what_it_was_filled_with():
    chunk = np.random.default_rng(0).bytes(MIB)
    host = Arena.create(MIB)
    host.views([(0, MIB)])[0][:] = chunk
    arenas = gpu_arenas(4 * MIB)
    arenas[0].fill(host, [(0, MIB)], [(2 * MIB, 4096), (0, MIB - 4096)])
    mapping = Mapping(os.dup(arenas[0].fd), arenas[0].size_bytes, MIB, arenas[0].device)
    tensor = torch.zeros(4, MIB // 4, dtype=torch.uint8, device="cuda:0")
    copier = copier_for(planes_of([tensor], [0]))
    copier.scatter(mapping, np.array([[2, 0, 3, 1]]), np.array([[0, 2 * MIB, 4096], [0, 0, MIB - 4096]]))
    assert tensor[[2, 0, 3, 1]].cpu().numpy().tobytes() == chunk
    for each in (mapping, host, *arenas):
        each.close()
