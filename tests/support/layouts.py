"""Paged KV in every layout, and the byte-exact check that the CPU, the interpreter and a GPU must all pass."""

import os

import numpy as np
import torch

from kvmesh_ops.arena import Arena
from kvmesh_ops.mapping import Mapping
from kvmesh_ops.planes import planes_of

BLOCKS = 14
PAGE = 4096

# Each takes a maker of random tensors, and gives the tensors and their block axes.
LAYOUTS = {
    "kv-first": lambda new: ([new(2, BLOCKS, 16, 2, 24) for _ in range(3)], [1] * 3),
    "blocks-first": lambda new: ([new(BLOCKS, 2, 16, 2, 32, dtype=torch.float16) for _ in range(2)], [0] * 2),
    "head-major": lambda new: ([new(2, BLOCKS, 2, 16, 16).permute(0, 1, 3, 2, 4) for _ in range(2)], [1] * 2),
    "heads-outside-blocks": lambda new: ([new(3, BLOCKS, 16, 8, dtype=torch.float32) for _ in range(2)], [1] * 2),
    "mla": lambda new: ([new(BLOCKS, 16, 72, dtype=torch.float8_e4m3fn) for _ in range(3)], [0] * 3),
    "4d": lambda new: ([new(BLOCKS, 2, 16, 40, dtype=torch.int8) for _ in range(2)], [0] * 2),
    "cross-layer": lambda new: ([new(BLOCKS, 5, 2, 16, 4, 32)], [0]),
    "views-of-one-allocation": lambda new: (list(new(BLOCKS, 3, 2, 16, 20).unbind(1)), [0] * 3),
    "padded": lambda new: ([new(BLOCKS, 1100)[:, 4:1028] for _ in range(2)], [0] * 2),
    "odd-bytes": lambda new: ([new(BLOCKS, 1003, dtype=torch.int8)[:, 1:1000] for _ in range(2)], [0] * 2),
    "every-other-item": lambda new: ([new(BLOCKS, 2, 4)[..., ::2]], [0]),
    "blocks-last": lambda new: ([new(3, BLOCKS, dtype=torch.float32)], [-1]),
    "mixed": lambda new: (
        [new(2, BLOCKS, 16, 32), new(BLOCKS, 16, 3, dtype=torch.float32), new(BLOCKS, 700), new(BLOCKS, 700)],
        [1, 0, 0, 0],
    ),
}


def tensors_in(layout, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)

    def new(*shape, dtype=torch.bfloat16):
        data = torch.randint(256, (int(np.prod(shape)) * dtype.itemsize,), dtype=torch.uint8, generator=generator)
        return data.to(device).view(dtype).view(shape)

    return LAYOUTS[layout](new)


def bytes_of(tensor, axis):
    """A copy, made by torch alone, with a row for each block: its bytes in memory order."""
    axis %= tensor.dim()
    others = sorted((i for i in range(tensor.dim()) if i != axis), key=lambda i: -tensor.stride(i))
    items = tensor.unsqueeze(-1).view(torch.uint8).permute(axis, *others, tensor.dim())
    return items.cpu().numpy().copy().reshape(tensor.shape[axis], -1)


def chunk_of(tensors, axes, planes, block_ids):
    """What a chunk of these blocks must hold."""
    pieces = []
    for tensor, axis, layer in zip(tensors, axes, planes.layers, strict=True):
        runs = bytes_of(tensor, axis)[block_ids].reshape(len(block_ids), -1, layer.run_bytes)
        pieces.append(runs.transpose(1, 0, 2).ravel())
    return np.concatenate(pieces)


def scattered_extents(chunks, chunk_bytes, rng, most=3):
    """Each chunk in up to `most` extents, out of order and with a page between them. Also returns the arena's size."""
    pieces = []
    for row in range(chunks):
        pages = np.arange(PAGE, chunk_bytes, PAGE)
        cuts = np.sort(rng.choice(pages, min(len(pages), (row + 1) % most), replace=False))
        pieces += [[row, 0, length] for length in np.diff([0, *cuts, chunk_bytes])]
    offset = PAGE
    for i in rng.permutation(len(pieces)):
        pieces[i][1] = offset
        offset += -(-pieces[i][2] // PAGE) * PAGE + PAGE
    return np.array(pieces, np.int64), int(offset)


def mapped_arena(size_bytes, segment_bytes=None):
    """A mapping, and the arena's bytes as its node sees them."""
    arena = Arena.create(size_bytes)
    mapping = Mapping(os.dup(arena.fd), size_bytes, segment_bytes or size_bytes)
    memory = np.frombuffer(arena.views([(0, size_bytes)])[0], np.uint8)
    arena.close()
    return mapping, memory


def check_copies(layout, make_copier, device="cpu", prepare=lambda mapping, planes: None):
    """Gather and scatter with split extents, absent blocks and some of the layers. No other byte may change."""
    rng = np.random.default_rng(1)
    tensors, axes = tensors_in(layout, device)
    planes = planes_of(tensors, axes)
    copier = make_copier(planes)
    sources, targets = rng.permutation(BLOCKS)[:12].reshape(2, 2, 3)
    extents, size_bytes = scattered_extents(2, 3 * planes.block_bytes, rng)
    mapping, memory = mapped_arena(size_bytes)
    prepare(mapping, planes)

    expected = np.full(size_bytes, 0xEE, np.uint8)
    memory[:] = expected
    absent = np.array([[False, True, False], [False] * 3])
    runs = [np.tile(np.repeat(absent[0], layer.run_bytes), len(layer.plane_addresses)) for layer in planes.layers]
    for row, block_ids in enumerate(sources):
        places = np.concatenate([np.arange(at, at + length) for _, at, length in extents[extents[:, 0] == row]])
        expected[places] = chunk_of(tensors, axes, planes, block_ids)
        if row == 0:
            expected[places[np.concatenate(runs)]] = 0xEE
    copier.gather(mapping, np.where(absent, -1, sources), extents)
    np.testing.assert_array_equal(memory, expected)

    pages = [bytes_of(tensor, axis) for tensor, axis in zip(tensors, axes, strict=True)]
    last = len(tensors) - 1
    for layers in (range(last, last + 1), None):
        copier.scatter(mapping, np.where(absent, -1, targets), extents, layers)
        for position in layers or range(len(tensors)):
            pages[position][targets[~absent]] = pages[position][sources[~absent]]
        for tensor, axis, page in zip(tensors, axes, pages, strict=True):
            np.testing.assert_array_equal(bytes_of(tensor, axis), page)
    mapping.close()
