import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from kvmesh_ops.planes import planes_of
from support.layouts import LAYOUTS, tensors_in


def signature(*tensors, axis=0):
    return planes_of(tensors, [axis] * len(tensors)).signature


def test_whatever_arranges_bytes_differently_changes_the_signature():
    kv = torch.zeros(4, 2, 16, 2, 8, dtype=torch.float16)
    many = [torch.zeros(4, size + 1) for size in range(60)]
    signatures = [
        signature(kv),
        signature(kv, kv.clone()),
        signature(kv.view(torch.bfloat16)),
        signature(kv.view(4, 2, 16, 4, 4)),
        signature(kv.view(4, 2, 2, 16, 8).transpose(2, 3)),
        signature(kv.view(2, 4, 16, 2, 8), axis=1),
        signature(*many),
        signature(*many[:-1], many[-1].int()),
        *(planes_of(*tensors_in(layout)).signature for layout in LAYOUTS),
    ]
    assert len(set(signatures)) == len(signatures)
    assert max(len(text.encode()) for text in signatures) < 200


def test_the_signature_ignores_the_block_count_and_the_library():
    # Stored chunks are found by this text, so it must not change between releases.
    for blocks in (1, 2, 7):
        for tensor in (torch.zeros(2, blocks, 16, 8), np.zeros((2, blocks, 16, 8), np.float32)):
            assert signature(tensor, axis=1) == "1 x float32[2,16,8] run=512"


def read_only():
    array = np.zeros((4, 8))
    array.flags.writeable = False
    return array


SHARED = torch.zeros(4, 8)


@pytest.mark.parametrize(
    ("tensors", "axis", "message"),
    [
        ([torch.zeros(4, 8), torch.zeros(5, 8)], 0, "tensor 1 has 5 blocks"),
        ([torch.zeros(4, 8)], 2, "has no axis 2"),
        ([torch.zeros(0, 8)], 0, "holds nothing"),
        ([torch.zeros(1, 8).expand(4, 8)], 0, "overlap"),
        ([torch.zeros(40).as_strided((4, 8), (4, 1))], 0, "overlap"),
        ([SHARED, SHARED], 0, "tensors 0 and 1 overlap"),
        ([SHARED[:, :5], SHARED[:, 4:]], 0, "tensors 0 and 1 overlap"),
        ([torch.zeros(4, 8, device="meta")], 0, "on meta"),
        ([torch.zeros(4, 8).to_sparse()], 0, "not a dense one"),
        ([[1, 2]], 0, "it is a list"),
        ([np.empty((4, 8), object)], 0, "Python objects"),
        ([read_only()], 0, "read-only"),
        ([np.zeros((2, 1 << 18), np.uint8)[:, ::2]], 0, "131072 pieces"),
    ],
)
def test_unusable_tensors_are_refused_by_name(tensors, axis, message):
    with pytest.raises(ValueError, match=message):
        planes_of(tensors, [axis] * len(tensors))


def test_planes_keep_their_memory_alive():
    array = np.zeros((4, 8))
    alive = weakref.ref(array)
    tensor = torch.from_numpy(array)
    planes = planes_of([tensor], [0])
    tensor.data = torch.zeros(1)
    del array, tensor
    gc.collect()
    assert alive().ctypes.data == planes.layers[0].plane_addresses[0]


def test_arrays_need_neither_torch_nor_cuda():
    code = (
        "import sys, numpy; from kvmesh_ops import arena, copier, device_arena, planes;"
        "copier.copier_for(planes.planes_of([numpy.zeros((2, 2))], [0]));"
        "assert not {'torch', 'triton', 'cuda.bindings'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
