"""The result of a lookup."""

from collections.abc import Sequence
from typing import Any, Self

from kvmesh.link.attachment import Attachment
from kvmesh_api.hashes import Prefix
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_api.v1.model_pb2 import DISK, GPU, HOST, PEER

_TIERS = {"gpu": GPU, "host": HOST, "disk": DISK, "peer": PEER}


class Hit:
    """Leading tokens that can be loaded, and a lease that keeps them in place. A pickled copy has no lease."""

    def __init__(self, prefix: Prefix, found: pb.Hit, lease: tuple[Attachment, int] | None = None) -> None:
        self.tokens = found.chunks * prefix.chunk_tokens
        self.prefix = prefix.head(self.tokens)
        self.holders = tuple(found.holders)
        """The addresses of the nodes that it was found on."""
        self._lengths, self._tiers = list(found.lengths), found.tiers
        self._lease = lease if self.tokens else None

    @property
    def lengths(self) -> Sequence[int]:
        """Every length that can be loaded, ascending. For a hybrid model it has gaps."""
        step = self.prefix.chunk_tokens
        return [chunks * step for chunks in self._lengths] or range(step, self.tokens + 1, step)

    @property
    def sources(self) -> dict[str, int]:
        """Tokens by the slowest tier that they need."""
        return {name: self._tiers.count(tier) * self.prefix.chunk_tokens for name, tier in _TIERS.items()}

    def renew(self) -> None:
        if lease := self._lease:
            lease[0].send(pb.Call(renew=pb.Renew(call=lease[1])))

    def release(self) -> None:
        """End the lease. The hit can still be retrieved, for as long as its chunks happen to stay."""
        lease, self._lease = self._lease, None
        if lease:
            lease[0].release(lease[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lease": None}

    def __repr__(self) -> str:
        return f"Hit(tokens={self.tokens})"
