"""Nodes that have no tiers, but run the real reporter. Each holds a range of numbered chunks."""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from kvmesh_api.hashes import HASH_BYTES
from kvmesh_api.keys import KEY_BYTES, namespace_digest
from kvmesh_api.v1.model_pb2 import BOTH, HOST, Engine, EngineStatus, LayerGroup, Model, Namespace
from kvmesh_node.membership.reporter import Reporter

MODEL = Model(name="model", weights="w", chunk_tokens=256, world=1, groups=[LayerGroup(block_tokens=16)])
NAMESPACE = namespace_digest(MODEL, 0, 0)
SHARED = range(1 << 60, (1 << 60) + 512)
"""A prefix that any node may hold beside its own chunks."""

_JOINING = 16


def hashes_of(numbers: range) -> bytes:
    """Half of each hash is its number, well mixed; the other half is the number itself."""
    plain = np.arange(numbers.start, numbers.stop, dtype=np.uint64)
    mixed = plain
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 1):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(factor)
    return np.stack([mixed, plain], axis=1).tobytes()


def keys_of(numbers: range) -> list[bytes]:
    keys = np.empty((len(numbers), KEY_BYTES), np.uint8)
    keys[:, :-HASH_BYTES] = np.frombuffer(NAMESPACE, np.uint8)
    keys[:, -HASH_BYTES:] = np.frombuffer(hashes_of(numbers), np.uint8).reshape(-1, HASH_BYTES)
    return keys.view(f"V{KEY_BYTES}").ravel().tolist()


class SimulatedNode:
    def __init__(self, number: int, controllers: Sequence[str], chunks: int) -> None:
        self.name = f"node-{number}"
        self.held = range(number << 40, (number << 40) + chunks)
        self.shared = SHARED[:0]
        self.reporter = Reporter(
            controllers, None, node=self.name, address="", boot_id=secrets.token_hex(8), contents=self
        )

    def store(self, chunks: int, *, evict: bool) -> range:
        """Take on new chunks, in place of the oldest if `evict`. Returns their numbers."""
        new, old = range(self.held.stop, self.held.stop + chunks), self.held[: chunks * evict]
        self.held = range(self.held.start + len(old), new.stop)
        self._changed(old, new)
        return new

    def share(self, chunks: int) -> None:
        self.shared = SHARED[:chunks]
        self._changed(SHARED)

    def tier_of(self, key: bytes) -> int:
        number = int.from_bytes(key[-8:], "little")
        return HOST if number in self.held or number in self.shared else 0

    def host_keys(self) -> list[bytes]:
        return keys_of(self.held) + keys_of(self.shared)

    def disk_keys(self) -> list[bytes]:
        return []

    def namespaces(self) -> list[Namespace]:
        return [Namespace(model=MODEL)]

    def engines(self) -> list[EngineStatus]:
        return [EngineStatus(engine=Engine(id=self.name, role=BOTH), model=MODEL, ranks=[0])]

    def _changed(self, *ranges: range) -> None:
        changed = self.reporter.changed
        for numbers in ranges:
            for key in keys_of(numbers):
                changed(key)


async def until(condition: Callable[[], object], step_s: float = 0.01) -> None:
    async with asyncio.timeout(300):
        while not condition():
            await asyncio.sleep(step_s)


async def start_nodes(numbers: Iterable[int], controllers: Sequence[str], chunks: int) -> list[SimulatedNode]:
    """A few at a time, since a node lists its keys to announce them, and here all share one process's memory."""
    nodes, slots = [SimulatedNode(number, controllers, chunks) for number in numbers], asyncio.Semaphore(_JOINING)

    async def start(node: SimulatedNode) -> None:
        async with slots:
            node.reporter.start()
            await until(lambda: node.reporter.connected and not node.reporter.backlog)

    await asyncio.gather(*map(start, nodes))
    return nodes


async def stop_nodes(nodes: Iterable[SimulatedNode]) -> None:
    await asyncio.gather(*(node.reporter.leave(0) for node in nodes))
