import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvmesh_ops.copier import copier_for
from kvmesh_ops.crew import Crew
from kvmesh_ops.planes import planes_of
from kvmesh_ops.virtual_memory import view
from support.layouts import LAYOUTS, check_copies, mapped_arena, scattered_extents, tensors_in


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_copied_exactly(layout):
    check_copies(layout, copier_for)


def random_arrays(rng, run_bytes, layers, blocks, misalign_bytes):
    arrays = []
    for layer in range(layers):
        memory = np.frombuffer(bytearray(rng.bytes(2 * blocks * run_bytes + 4096)), np.uint8)
        start = layer * misalign_bytes % 4096
        arrays.append(memory[start : start + 2 * blocks * run_bytes].reshape(2, blocks, run_bytes))
    return arrays


@pytest.mark.parametrize(
    ("run_bytes", "misalign_bytes"),
    [(1024, 1), (6144, 64), (32768, 0), (300_000, 16), (4096, 4096), (4096, 256), (100, 1)],
)
def test_large_loads_and_stores_run_side_by_side(run_bytes, misalign_bytes):
    rng = np.random.default_rng(run_bytes)
    per_chunk = max(min(65536 // run_bytes, 64), 1)
    arrays = random_arrays(rng, run_bytes, 5, 12 * per_chunk, misalign_bytes)
    planes = planes_of(arrays, [1] * 5)
    copier = copier_for(planes)

    def round_trip(sources, targets, seed):
        extents, size_bytes = scattered_extents(3, per_chunk * planes.block_bytes, np.random.default_rng(seed))
        mapping, _ = mapped_arena(size_bytes)
        copier.gather(mapping, sources, extents)
        copier.scatter(mapping, targets, extents)
        mapping.close()

    sources, targets = rng.permutation(planes.blocks).reshape(2, 2, 3, per_chunk)
    expected = [array[:, sources] for array in arrays]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(round_trip, sources, targets, range(2)))
    for array, wanted in zip(arrays, expected, strict=True):
        assert np.array_equal(array[:, sources], wanted)
        assert np.array_equal(array[:, targets], wanted)


def test_tensors_on_both_sides_of_the_arena_are_copied_without_a_buffer():
    size_bytes = 4 << 20
    mappings = sorted((mapped_arena(size_bytes) for _ in range(3)), key=lambda pair: pair[0].address)
    neighbours = [view(mapping.address, [64, size_bytes // 64]) for mapping, _ in mappings[::2]]
    copier = copier_for(planes_of(neighbours, [0, 0]))
    blocks, extents = np.arange(32)[None], np.array([[0, 0, size_bytes]])
    tracemalloc.start()
    copier.gather(mappings[1][0], blocks, extents)
    copier.scatter(mappings[1][0], blocks, extents)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 256 << 10


def test_reversed_arrays_are_copied_by_block_id():
    array = np.arange(6 * 4 * 8, dtype=np.int32).reshape(6, 4, 8)[::-1, ::-1]
    expected = array[[0, 4]]
    copier = copier_for(planes_of([array], [0]))
    mapping, _ = mapped_arena(4096)
    extents = np.array([[0, 0, 256]])
    copier.gather(mapping, np.array([[0, 4]]), extents)
    copier.scatter(mapping, np.array([[5, 1]]), extents)
    assert np.array_equal(array[[5, 1]], expected)


@pytest.mark.parametrize(
    ("blocks", "extents", "layers", "message"),
    [
        ([[4]], [[0, 0, 64]], None, "there are 4 blocks"),
        ([[-2]], [[0, 0, 64]], None, "there are 4 blocks"),
        ([[0]], [[0, 4090, 64]], None, "outside an arena"),
        ([[0]], [[0, -64, 64]], None, "outside an arena"),
        ([[0]], [[0, 0, 128]], None, "its blocks hold 64"),
        ([[0]], [[1, 0, 64]], None, "in a copy of 1"),
        ([[0], [1]], [[0, 0, 32], [1, 64, 64], [0, 32, 32]], None, "out of order"),
        ([[0]], [[0, 0, 64]], range(0, 2, 2), "neighbouring"),
    ],
)
def test_a_stray_copy_is_refused_before_it_writes(blocks, extents, layers, message):
    array = np.ones((4, 64), np.uint8)
    mapping, _ = mapped_arena(4096)
    with pytest.raises(ValueError, match=message):
        copier_for(planes_of([array], [0])).scatter(mapping, np.array(blocks), np.array(extents), layers)
    assert array.all()


def test_a_closed_mapping_is_not_touched():
    mapping, _ = mapped_arena(4096)
    mapping.close()
    with pytest.raises(OSError, match="no longer mapped"):
        copier_for(planes_of([np.ones((4, 64), np.uint8)], [0])).gather(
            mapping, np.array([[0]]), np.array([[0, 0, 64]])
        )


def test_no_tensors_copy_nothing():
    mapping, memory = mapped_arena(4096)
    copier_for(planes_of([], [])).gather(mapping, np.full((1, 2), -1), np.array([[0, 0, 0]]))
    assert not memory.any()


def test_blocks_are_read_in_the_tensors_own_order():
    tensors, axes = tensors_in("head-major")
    copier = copier_for(planes_of(tensors, axes))
    expected = tensors[1][:, [5, 2]].movedim(1, 0).unsqueeze(-1).view(torch.uint8)
    assert np.array_equal(copier.read_blocks(1, [5, 2]), expected.numpy())
    with pytest.raises(ValueError, match="there are 14 blocks"):
        copier.read_blocks(0, [-1])


def test_a_failed_copy_waits_for_the_other_threads():
    crew = Crew()
    if crew.threads < 2:
        pytest.skip("needs two cores")
    caller, both_running, failed, finished = threading.current_thread(), threading.Barrier(2), threading.Event(), []

    def task():
        both_running.wait(20)
        if threading.current_thread() is caller:
            failed.set()
            raise MemoryError
        failed.wait(20)
        finished.append(np.ones(1 << 22).sum())

    with pytest.raises(MemoryError):
        crew.run([task, task], threads=2)
    assert finished


def test_chunks_that_lie_side_by_side_keep_their_own_bytes():
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng, 1024, 2, 20, 0)
    mapping, memory = mapped_arena(5 * 8192)
    blocks = np.array([[3, 1], [0, 7], [-1, 4], [5, 6], [9, 8]])
    extents = np.array([[0, 0, 8192], [1, 8192, 8192], [2, 16384, 8192], [4, 24576, 8192]])
    copier_for(planes_of(arrays, [1, 1])).gather(mapping, blocks, extents)
    expected = np.stack([np.stack(arrays)[:, :, row] for row in blocks[[0, 1, 2, 4, 4]]])
    expected[2, :, :, 0] = expected[4] = 0
    assert np.array_equal(memory, expected.ravel())
