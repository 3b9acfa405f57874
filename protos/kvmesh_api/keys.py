"""Keys: a namespace's digest followed by a prefix hash."""

import hashlib
import json

import numpy as np
import numpy.typing as npt

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.hashes import HASH_BYTES
from kvmesh_api.limits import MAX_GROUPS, MAX_SHARDS, MAX_TOKENS, check_name
from kvmesh_api.v1.model_pb2 import LayerGroup, Model

NAMESPACE_BYTES = 16
KEY_BYTES = NAMESPACE_BYTES + HASH_BYTES


def model_fields(model: Model) -> dict[str, object]:
    """The readable fields that two engines must agree on to share KV."""
    return {
        "name": model.name,
        "weights": model.weights,
        "variant": model.variant,
        "dtype": model.dtype,
        "layout": model.layout,
        "chunk_tokens": model.chunk_tokens,
        "world": model.world,
        "groups": [[group.name, group.block_tokens, group.window_tokens, group.state] for group in model.groups],
    }


def model_digest(model: Model) -> bytes:
    # JSON, because protobuf does not promise the same bytes from one release to the next.
    return hashlib.sha256(json.dumps(model_fields(model)).encode()).digest()[:NAMESPACE_BYTES]


def namespace_digest(model: Model, rank: int, group: int) -> bytes:
    return _digest(model_digest(model), rank, group)


def namespace_digests(model: Model) -> list[bytes]:
    """Every namespace of a model, by rank and then by group."""
    digest = model_digest(model)
    return [_digest(digest, rank, group) for rank in range(model.world) for group in range(len(model.groups))]


def placement_ids(namespace: bytes, hashes: bytes) -> npt.NDArray[np.uint64]:
    """The 64 bits by which the controller knows each key. A collision costs one wasted question to a peer."""
    words: npt.NDArray[np.uint64] = np.frombuffer(hashes, "<u8")
    return words[::2] ^ np.uint64(int.from_bytes(namespace[:8], "little"))


def placement_ids_of_keys(keys: bytes) -> npt.NDArray[np.uint64]:
    """The same ids, from packed keys."""
    words: npt.NDArray[np.uint64] = np.frombuffer(keys, "<u8")
    return words[::4] ^ words[2::4]


def needs_whole_prefix(group: LayerGroup) -> bool:
    return not (group.state or group.window_tokens)


def needed_chunks(group: LayerGroup, chunk_tokens: int, tokens: int) -> range:
    """The chunks that a layer group needs in order to go on after `tokens`."""
    behind = tokens if needs_whole_prefix(group) else 1 if group.state else max(1, group.window_tokens - 1)
    return range(max(0, tokens - behind) // chunk_tokens, -(-tokens // chunk_tokens))


def trailing_chunks(group: LayerGroup, chunk_tokens: int) -> int | None:
    """How many of a prefix's last chunks a hit needs in this group. None means all."""
    return None if needs_whole_prefix(group) else len(needed_chunks(group, chunk_tokens, MAX_TOKENS * chunk_tokens))


def check_model(model: Model) -> None:
    check_name("model", model.name, required=True)
    check_name("weights", model.weights, required=True)
    for field in ("variant", "dtype", "layout"):
        check_name(field, getattr(model, field))
    if not 1 <= model.world <= MAX_SHARDS:
        raise InvalidRequest(f"the model has {model.world} shards; give 1 to {MAX_SHARDS}")
    if not 1 <= len(model.groups) <= MAX_GROUPS:
        raise InvalidRequest(f"the model has {len(model.groups)} layer groups; give 1 to {MAX_GROUPS}")
    if not 1 <= model.chunk_tokens <= MAX_TOKENS:
        raise InvalidRequest(f"chunk_tokens is {model.chunk_tokens}; give 1 to {MAX_TOKENS}")
    for group in model.groups:
        check_name("a layer group's name", group.name)
        if not group.block_tokens or model.chunk_tokens % group.block_tokens:
            raise InvalidRequest(
                f"chunk_tokens ({model.chunk_tokens}) must be a multiple of block_tokens ({group.block_tokens})"
            )


def _digest(model: bytes, rank: int, group: int) -> bytes:
    return hashlib.sha256(model + f"{rank} {group}".encode()).digest()[:NAMESPACE_BYTES]
