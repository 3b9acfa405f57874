"""Checksums of an engine's live KV by slot, with which an operator proves that what was loaded is what was stored."""

import hashlib
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from kvmesh.pages.groups import PagedGroup
from kvmesh_api.errors import InvalidRequest
from kvmesh_api.slots import format_slots, parse_slots
from kvmesh_api.v1.admin_pb2 import ChecksumRequest, ChecksumResponse

_MAX_CHECKSUMS = 1 << 17
_STEP_BYTES = 32 << 20
_DIGEST_BYTES = 16


def checksum_slots(groups: Sequence[PagedGroup], request: ChecksumRequest) -> ChecksumResponse:
    """The same KV gives the same checksums, whichever blocks it lies in."""
    group = _group(groups, request.group)
    slots = parse_slots(request.slots)
    size = request.chunk_slots or len(slots)
    _check(group, slots, size)
    by_layer = [
        [_digest(group, layer, slots[start : start + size]) for start in range(0, len(slots), size)]
        for layer in range(len(group.names))
    ]
    response = ChecksumResponse(slots=format_slots(slots))
    if request.per_layer:
        for name, digests in zip(group.names, by_layer, strict=True):
            response.layers.add(name=name, checksums=[digest.hex() for digest in digests])
    else:
        combined = (hashlib.sha256(b"".join(digests)).digest() for digests in zip(*by_layer, strict=True))
        response.checksums.extend(digest[:_DIGEST_BYTES].hex() for digest in combined)
    return response


def _group(groups: Sequence[PagedGroup], name: str) -> PagedGroup:
    here = {group.spec.name: group for group in groups if group.names}
    if not name and len(here) == 1:
        name = next(iter(here))
    if name not in here:
        raise InvalidRequest(f"name one of this shard's layer groups: {', '.join(map(repr, here))}")
    return here[name]


def _check(group: PagedGroup, slots: npt.NDArray[np.int64], chunk_slots: int) -> None:
    block_tokens = group.spec.block_tokens
    count = group.planes.blocks * block_tokens
    if len(wrong := slots[slots >= count]):
        raise InvalidRequest(f"slots {format_slots(wrong)[:200]} are out of range; the valid range is [0,{count - 1}]")
    if -(-len(slots) // chunk_slots) * len(group.names) > _MAX_CHECKSUMS:
        raise InvalidRequest(f"that would be more than {_MAX_CHECKSUMS} checksums; give a larger chunk_slots")
    whole_blocks = np.add.outer(slots[::block_tokens] // block_tokens * block_tokens, np.arange(block_tokens))
    if None in group.token_axes and (chunk_slots % block_tokens or not np.array_equal(slots, whole_blocks.ravel())):
        raise InvalidRequest(
            f"this layout is packed, or was registered without a clear token_axis, so only whole blocks can be summed; "
            f"give slots such as [0,{block_tokens - 1}], and a chunk_slots that is a multiple of {block_tokens}"
        )


def _digest(group: PagedGroup, layer: int, slots: npt.NDArray[np.int64]) -> bytes:
    block_tokens, axis, sha = group.spec.block_tokens, group.token_axes[layer], hashlib.sha256()
    step = max(1, _STEP_BYTES // group.planes.layers[layer].block_bytes)
    if axis is None:
        slots = slots[::block_tokens]
    for start in range(0, len(slots), step):
        block_ids, offsets = np.divmod(slots[start : start + step], block_tokens)
        distinct, rows = np.unique(block_ids, return_inverse=True)
        blocks = group.copier.read_blocks(layer, distinct)
        sha.update((blocks[rows] if axis is None else np.moveaxis(blocks, axis + 1, 1)[rows, offsets]).tobytes())
    return sha.digest()[:_DIGEST_BYTES]
