import numpy as np
import pytest
import torch

from kvmesh_ops import block_copier
from kvmesh_ops.block_copier import BlockCopier
from kvmesh_ops.planes import planes_of


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_blocks_arrive_whole_in_another_memory_order(monkeypatch, dtype, as_on_a_gpu):
    monkeypatch.setattr(block_copier, "_HOST_BATCH_BYTES", 100)
    monkeypatch.setattr(block_copier, "_GPU_BATCH_BYTES", 100)
    sources = [torch.randn(2, 6, 4, 3).to(dtype) for _ in range(3)]
    targets = [torch.zeros(9, 2, 3, 4).to(dtype).permute(1, 0, 3, 2) for _ in range(3)]
    source, target = planes_of(sources, [1] * 3), planes_of(targets, [1] * 3)
    source_ids, target_ids = np.array([5, 0, 5]), np.array([1, 8, 2])
    if as_on_a_gpu:
        block_copier.copy_with_torch(list(zip(source.layers, target.layers, strict=True)), source_ids, target_ids)
    else:
        BlockCopier(source, target).copy(source_ids, target_ids)
    for before, after in zip(sources, targets, strict=True):
        expected = torch.zeros(after.shape)
        expected[:, target_ids] = before.float()[:, source_ids]
        assert torch.equal(after.float(), expected)


def test_unlike_blocks_and_unknown_ids_are_refused():
    planes = planes_of([np.zeros((4, 8), np.float32)], [0])
    with pytest.raises(ValueError, match="do not fit"):
        BlockCopier(planes, planes_of([np.zeros((4, 8), np.int32)], [0]))
    with pytest.raises(ValueError, match="there are 4 blocks"):
        BlockCopier(planes, planes).copy([0], [4])
