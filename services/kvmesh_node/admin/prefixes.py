"""Turns the prefix that an operator names into the chunks of every shard and layer group."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import NamedTuple

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.hashes import as_tokens, hash_tokens
from kvmesh_api.keys import check_model
from kvmesh_api.v1.admin_pb2 import HashedPrefix, PinRequest, PrefetchRequest
from kvmesh_node.catalog import Want, check_tenant, keys_in
from kvmesh_node.parts import Parts
from kvmesh_node.paths.lookups import Shape
from kvmesh_node.peers.search import Search

_MAX_LAYOUTS = 64


class Target(NamedTuple):
    """A prefix in one of a model's layouts."""

    shape: Shape
    hashes: list[bytes]
    tenant: bytes

    @property
    def keys(self) -> list[bytes]:
        return [key for digest in self.shape.digests for key in keys_in(digest, self.hashes)]

    @asynccontextmanager
    async def wants(self, parts: Parts, *, from_peers: bool = True) -> AsyncIterator[list[list[Want]]]:
        """A list for each namespace that this node knows, or learns from the peers that have what it lacks."""
        with closing(Search(parts, self.shape.digests, self.hashes)) as search:
            if from_peers:
                await search.ask_controller(self.keys)
            spaces = filter(None, map(parts.tiers.catalog.get, self.shape.digests))
            yield [space.wants(self.hashes, self.tenant, range(len(self.hashes))) for space in spaces]


def hashed_target(prefix: HashedPrefix) -> Target:
    check_model(prefix.model)
    shape = Shape(prefix.model)
    return Target(shape, shape.split(prefix.hashes), check_tenant(prefix.tenant))


def targets(parts: Parts, request: PinRequest | PrefetchRequest, world: int = 0) -> list[Target]:
    """One for each layout that the request names, or else that is known under the model's name."""
    if len(request.layouts) > _MAX_LAYOUTS:
        raise InvalidRequest(
            f"the request stands for {len(request.layouts)} layouts of the model, and the limit is {_MAX_LAYOUTS}; "
            "start an engine with the one that is meant"
        )
    ids, found = as_tokens(request.tokens), []
    for layout in request.layouts or parts.tiers.catalog.layouts(request.model, world):
        check_model(layout)
        prefix = hash_tokens(ids, layout.chunk_tokens, salt=request.salt, adapter=request.adapter)
        found.append(hashed_target(HashedPrefix(model=layout, hashes=prefix.hashes, tenant=prefix.tenant)))
    return found
