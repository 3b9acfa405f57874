"""The namespaces that a node knows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvmesh_api.errors import InvalidRequest, Unavailable
from kvmesh_api.hashes import TENANT_BYTES
from kvmesh_api.keys import (
    NAMESPACE_BYTES,
    check_model,
    model_digest,
    namespace_digest,
    needs_whole_prefix,
)
from kvmesh_api.limits import check_name
from kvmesh_api.sizes import format_size
from kvmesh_api.v1.model_pb2 import LayerGroup, Model, Namespace

_MAX_SPACES = 16384


class Want(NamedTuple):
    """A chunk that somebody wants to read or write."""

    space: "Space"
    position: int
    key: bytes
    parent: bytes
    tenant: bytes
    transient: bool = False


@dataclass(eq=False, slots=True)
class Space:
    """A namespace, and what it has on this node."""

    digest: bytes
    namespace: Namespace
    chunk_bytes: int
    chained: bool
    """Whether a chunk is useless without the one before it."""
    registrations: int = 0
    host_chunks: int = 0

    @property
    def group(self) -> LayerGroup:
        return self.namespace.model.groups[self.namespace.group]

    def keys(self, hashes: Iterable[bytes]) -> list[bytes]:
        return keys_in(self.digest, hashes)

    def wants(self, hashes: list[bytes], tenant: bytes, positions: Iterable[int], tail: bool = False) -> list[Want]:
        """Some chunks of a prefix. With `tail`, its last chunk lasts only while somebody claims it."""
        last = len(hashes) - 1 if tail else -1
        return [
            Want(self, i, self.digest + hashes[i], hashes[i - 1] if i else b"", tenant, i == last) for i in positions
        ]


def keys_in(digest: bytes, hashes: Iterable[bytes]) -> list[bytes]:
    return [digest + one for one in hashes]


def check_tenant(tenant: bytes) -> bytes:
    if len(tenant) != TENANT_BYTES:
        raise InvalidRequest(f"the tenant tag has {len(tenant)} bytes; it must have {TENANT_BYTES}")
    return tenant


def marked(mask: bytes, count: int) -> list[int]:
    """The positions that a message marks, with one byte for each of `count` hashes."""
    if len(mask) != count:
        raise InvalidRequest(f"a mask of {len(mask)} bytes was given for {count} hashes")
    return [position for position, mark in enumerate(mask) if mark]


class Catalog:
    def __init__(self, max_chunk_bytes: int, on_learn: Callable[[Namespace], None]) -> None:
        self._max_chunk_bytes = max_chunk_bytes
        self._on_learn = on_learn
        self._spaces: dict[bytes, Space] = {}
        self._by_name: dict[str, list[Space]] = {}

    def __iter__(self) -> Iterator[Space]:
        return iter(self._spaces.values())

    def get(self, digest: bytes) -> Space | None:
        return self._spaces.get(digest)

    def named(self, model: str) -> list[Space]:
        return self._by_name.get(model, [])

    def of_key(self, key: bytes) -> Space | None:
        return self._spaces.get(key[:NAMESPACE_BYTES])

    def learn(self, namespace: Namespace) -> Space:
        """The space of a namespace that a client, a peer or the disk describes."""
        self._check(namespace)
        digest = namespace_digest(namespace.model, namespace.rank, namespace.group)
        if known := self._spaces.get(digest):
            if (known.chunk_bytes, known.namespace.tensors) != (namespace.chunk_bytes, namespace.tensors):
                raise InvalidRequest(
                    f"layout {namespace.model.layout!r} of {namespace.model.name!r} already stands for the tensors "
                    f"{known.namespace.tensors!r}, not {namespace.tensors!r}; give these another layout"
                )
            return known
        if len(self._spaces) >= _MAX_SPACES:
            self._forget_one()
        kept = Namespace()
        kept.CopyFrom(namespace)  # A part of a message keeps all of that message in memory.
        chained = needs_whole_prefix(kept.model.groups[kept.group])
        space = self._spaces[digest] = Space(digest, kept, kept.chunk_bytes, chained)
        self._by_name.setdefault(kept.model.name, []).append(space)
        self._on_learn(kept)
        return space

    def layouts(self, name: str, world: int = 0) -> list[Model]:
        """The models that are known under a name. With `world`, only those with that many shards."""
        check_name("model", name, required=True)
        models = [space.namespace.model for space in self.named(name)]
        found = {model_digest(model): model for model in models if world in (0, model.world)}
        if not found:
            models = [space.namespace.model for space in self]
            known = sorted({f"{model.name!r} (world size {model.world})" for model in models})
            raise Unavailable(
                f"no layout is known for model {name!r}{f' with world size {world}' if world else ''}; "
                f"start an engine with it first. Known models: {', '.join(known[:20]) or 'none'}"
            )
        return list(found.values())

    def _check(self, namespace: Namespace) -> None:
        model = namespace.model
        check_model(model)
        check_name("tensors", namespace.tensors)
        if namespace.rank >= model.world or namespace.group >= len(model.groups):
            raise InvalidRequest(f"{model.name!r} has no shard {namespace.rank} with a layer group {namespace.group}")
        if not 0 < namespace.chunk_bytes <= self._max_chunk_bytes:
            raise InvalidRequest(
                f"a chunk of {model.name!r} takes {format_size(namespace.chunk_bytes)}, and this node takes chunks of "
                f"up to {format_size(self._max_chunk_bytes)}; give it more --host-memory, or use smaller chunks"
            )

    def _forget_one(self) -> None:
        unused = next((space for space in self if not (space.registrations or space.host_chunks)), None)
        if unused is None:
            raise Unavailable(f"this node already holds {_MAX_SPACES} namespaces; delete a model that is not in use")
        del self._spaces[unused.digest]
        name = unused.namespace.model.name
        self._by_name[name].remove(unused)
        if not self._by_name[name]:
            del self._by_name[name]
