"""What the scheduler and its workers tell each other, inside vLLM's own messages."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

import kvmesh


class Run(NamedTuple):
    """Part of a block table, from position `first` on. Block 0 is vLLM's stand-in for no block."""

    first: int
    blocks: list[int]

    def table(self) -> list[int | None]:
        return [*[None] * self.first, *(block or None for block in self.blocks)]


Runs: TypeAlias = dict[str, Run]
"""By layer group. Whole tables would cost the scheduler time in proportion to a sequence's length."""

Adapter: TypeAlias = tuple[int, str]
"""vLLM's id for a LoRA adapter, and the fingerprint of its contents."""


@dataclass
class Introduction(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What only a worker knows of the namespace. With a `refusal`, the whole engine runs uncached."""

    rank: int = 0
    shards: int = 0
    fingerprint: str = ""
    variant: str = ""
    layout: str = ""
    refusal: str = ""


@dataclass(frozen=True)
class Naming:
    """The namespace that all of an engine's parts use. `epoch` changes whenever the weights may have."""

    model: str
    weights: str
    variant: str
    layout: str
    epoch: str

    def arguments(self, block_tokens: int, chunk_tokens: int) -> dict[str, Any]:
        """What the scheduler's `open` and each worker's `register` must agree on."""
        names = {"model": self.model, "weights": self.weights, "variant": self.variant, "layout": self.layout}
        return names | {"block_tokens": block_tokens, "chunk_tokens": chunk_tokens}


@dataclass
class Load:
    """Tokens `start` to `end` of a hit, or of a ticket and the prompt that it is for."""

    request_id: str
    source: kvmesh.Hit | tuple[str, kvmesh.Prefix]
    runs: Runs
    start: int
    end: int
    adapter: Adapter | None


@dataclass
class Save:
    """The tokens of `prefix` from `start` on. With a ticket they are published for a decoder."""

    prefix: kvmesh.Prefix
    runs: Runs
    start: int
    adapter: Adapter | None
    destination: str
    ticket: str = ""


@dataclass
class Step(KVConnectorMetadata):  # type: ignore[misc]
    loads: list[Load] = field(default_factory=list)
    saves: dict[int, Save] = field(default_factory=dict)
    naming: Naming | None = None
    """Sent when it has changed."""
    fills_pool: bool = False
    """The step computes or loads KV."""
    pool_emptied: bool = False
    """vLLM's prefix cache was reset since the last step."""
    fence: bool = False
    """Earlier saves have lost their pins, and must end before any block is written."""
    fingerprint: bool = False
    """Fingerprint the live weights."""


@dataclass
class Report(KVConnectorWorkerMetadata):  # type: ignore[misc]
    saved: list[int] = field(default_factory=list)
    """A save is listed once by each worker, when that worker no longer reads its blocks."""
    outdated: list[str] = field(default_factory=list)
    """Epochs in which the weights were updated."""
    fingerprints: list[tuple[str, int, str | None]] = field(default_factory=list)
    """Epoch, rank and fingerprint. None if the rank cannot vouch for the KV in its pool."""
    nodes: dict[int, str] = field(default_factory=dict)
    """The address of a rank's node, when it has changed."""

    def __bool__(self) -> bool:
        return bool(self.saved or self.outdated or self.fingerprints or self.nodes)

    def aggregate(self, other: Self) -> "Report":
        return Report(
            self.saved + other.saved,
            self.outdated + other.outdated,
            self.fingerprints + other.fingerprints,
            self.nodes | other.nodes,
        )
