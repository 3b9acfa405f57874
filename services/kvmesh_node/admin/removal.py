"""Clear and Delete. Both work in slices, so that a million chunks do not stall the node."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeAlias

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.hashes import HASH_BYTES, hash_tokens, tenant_of
from kvmesh_api.keys import NAMESPACE_BYTES, namespace_digest
from kvmesh_api.limits import check_name
from kvmesh_api.v1.admin_pb2 import ClearRequest, DeleteRequest
from kvmesh_api.v1.model_pb2 import DISK, GPU, HOST, Model
from kvmesh_node.tiers.tiers import Tiers

_SLICE = 2048
_ALL = frozenset({GPU, HOST, DISK})

_Matches: TypeAlias = Callable[[bytes, bytes], bool]
"""Takes a key and its tenant."""


async def clear(tiers: Tiers, request: ClearRequest) -> int:
    if not set(request.tiers) <= _ALL:
        raise InvalidRequest("only the GPU, HOST and DISK tiers can be cleared")
    return await _remove(tiers, frozenset(request.tiers) or _ALL, _of_model(tiers, request.model))


async def delete(tiers: Tiers, request: DeleteRequest) -> int:
    if request.tokens:
        return await _delete_prefix(tiers, request)
    if request.adapter or not (request.model or request.HasField("salt")):
        raise InvalidRequest("say what to delete: a model, a salt, or a model and tokens (with their adapter, if any)")
    of_model, tag = _of_model(tiers, request.model), tenant_of(request.salt) if request.HasField("salt") else None
    return await _remove(tiers, _ALL, lambda key, tenant: tag in (None, tenant) and of_model(key, tenant))


async def _delete_prefix(tiers: Tiers, request: DeleteRequest) -> int:
    """Its chunks go, and so do all that extend them, which nothing could reach any more."""
    check_name("model", request.model, required=True)
    models = _models(tiers, request.model)
    doomed: list[bytes] = []
    for chunk_tokens in {model.chunk_tokens for model in models.values()}:
        hashes = hash_tokens(request.tokens, chunk_tokens, salt=request.salt, adapter=request.adapter).hashes
        doomed += (hashes[i : i + HASH_BYTES] for i in range(0, len(hashes), HASH_BYTES))
    # A window or a state keeps only some of a prefix's chunks, so descent is traced over all the model's namespaces.
    children = defaultdict[bytes, set[bytes]](set)
    for chunk in tiers.host.held:
        children[chunk.parent].add(chunk.key[NAMESPACE_BYTES:])
    async for records in _slices(tiers, _ALL):
        for key, parent, _ in records:
            if key[:NAMESPACE_BYTES] in models:
                children[parent].add(key[NAMESPACE_BYTES:])
    for one in doomed:
        doomed += children.pop(one, ())
    lookup = set(doomed)
    return await _remove(
        tiers, _ALL, lambda key, _: key[NAMESPACE_BYTES:] in lookup and key[:NAMESPACE_BYTES] in models
    )


async def _remove(tiers: Tiers, which: frozenset[int], matches: _Matches) -> int:
    """Returns how many keys left at least one tier."""
    disk = tiers.disk if DISK in which else None
    memories = [tiers.host] if HOST in which else [gpu.tier for gpu in tiers.gpus] if GPU in which else []
    if HOST in which:
        tiers.host.doom_writes(lambda chunk: matches(chunk.key, chunk.tenant))
    removed = 0
    # Host memory is searched in any case: its chunks are the GPUs' too, and may be waiting to go to disk.
    async for records in _slices(tiers, which):
        gone = dict.fromkeys(key for key, _, tenant in records if matches(key, tenant))
        for key in gone:
            removed += any([*(memory.remove(key) for memory in memories), disk is not None and disk.remove(key)])
        if HOST in which:
            # A load from disk may have started since the last slice, and would bring its chunk back.
            tiers.host.doom_writes(lambda chunk: chunk.key in gone)  # noqa: B023
    tiers.room_made()
    if disk is not None:
        await disk.sync()
    return removed


async def _slices(tiers: Tiers, which: frozenset[int]) -> AsyncIterator[list[tuple[bytes, bytes, bytes]]]:
    """The key, parent and tenant of each chunk in host memory and, if it is among `which`, on disk."""
    disk = tiers.disk if DISK in which else None
    keys: Sequence[bytes] = [*tiers.host.chunks, *(() if disk is None else disk.keys())]
    for start in range(0, len(keys), _SLICE):
        records = []
        for key in keys[start : start + _SLICE]:
            if chunk := tiers.host.chunks.get(key):
                records.append((key, chunk.parent, chunk.tenant))
            elif disk is not None and (described := disk.describe(key)):
                records.append((key, *described))
        yield records
        await asyncio.sleep(0)


def _of_model(tiers: Tiers, name: str) -> _Matches:
    check_name("model", name)
    models = _models(tiers, name)
    return lambda key, _: not name or key[:NAMESPACE_BYTES] in models


def _models(tiers: Tiers, name: str) -> dict[bytes, Model]:
    """The namespaces of this name that may have chunks here, by digest."""
    known = [space.namespace for space in tiers.catalog.named(name)]
    on_disk = [] if tiers.disk is None else tiers.disk.namespaces()
    named = (one for one in (*known, *on_disk) if one.model.name == name)
    return {namespace_digest(one.model, one.rank, one.group): one.model for one in named}
