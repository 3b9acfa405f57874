"""Gives blocks to sequences, sharing all that can be shared.

One rule makes it safe: a block that holds an uncomputed token belongs to one sequence alone. So whatever an engine
writes, no other sequence and no cached prefix can see it.
"""

from collections.abc import Iterable
from concurrent.futures import Future
from itertools import takewhile
from typing import Any

from kvmesh import Cache, Client, Group, HashChain, InvalidRequest, Media
from kvmesh.blocks.cluster import Cluster
from kvmesh.blocks.pages import Pages, Tensors
from kvmesh.blocks.pool import NULL_BLOCK, OutOfBlocks, Pool
from kvmesh.blocks.sequence import Device, Sequence
from kvmesh.blocks.window import Window
from kvmesh_api.hashes import Tokens, as_tokens
from kvmesh_api.limits import MAX_TOKENS


class Allocator:
    """Use it from one thread. A call that raises has changed nothing."""

    def __init__(
        self,
        tensors: Tensors,
        swap_tensors: Tensors = (),
        *,
        block_tokens: int,
        block_axis: int = 0,
        window_tokens: int | None = None,
    ) -> None:
        _check_positive("block_tokens", block_tokens)
        if window_tokens is not None:
            _check_positive("window_tokens", window_tokens)
        self.block_tokens = block_tokens
        self._tensors, self._block_axis = tensors, block_axis
        self._window = Window(window_tokens, block_tokens, step_tokens=block_tokens)
        self._pages = Pages(tensors, swap_tensors, block_axis)
        self._pools = {device: Pool(blocks) for device, blocks in self._pages.blocks.items()}
        self._gpu = self._pools["gpu"]
        self._sequences: set[Sequence] = set()
        self._copies: dict[int, int] = {}  # pending, as target: source
        self._cluster: Cluster | None = None
        self._asked_tokens = self._hit_tokens = 0

    def attach(self, client: Client, **identity: Any) -> Cache:
        """Load missing prefixes from the cluster, and store computed ones. `identity` goes to `client.register`."""
        if self._cluster or self._sequences:
            raise InvalidRequest("attach one client, before the first sequence is allocated")
        if self._window.tokens:
            layers = self._tensors if hasattr(self._tensors, "keys") else range(len(self._tensors))
            identity["groups"] = [Group("window", tuple(layers), window_tokens=self._window.tokens)]
        cache = client.register(self._tensors, block_tokens=self.block_tokens, block_axis=self._block_axis, **identity)
        self._cluster = Cluster(cache, self._gpu, self.block_tokens)
        self._window.step_tokens = cache.chunk_tokens
        return cache

    def allocate(
        self,
        tokens: Tokens = (),
        *,
        salt: str = "",
        adapter: str = "",
        media: Iterable[Media] = (),
        ticket: str | None = None,
    ) -> Sequence:
        """Start a sequence from its longest cached prefix. Only a hand-off's ticket can cover the last token."""
        if ticket is not None and not self._cluster:
            raise InvalidRequest("a ticket needs a client; call attach() first")
        sequence = Sequence(HashChain(self.block_tokens, salt=salt, adapter=adapter, media=media), as_tokens(tokens))
        self._place(sequence)
        self._sequences.add(sequence)
        if self._cluster:
            self._load(self._cluster, sequence, ticket)
        self._asked_tokens += len(sequence)
        self._hit_tokens += sequence.computed_tokens
        return sequence

    def append(self, sequence: Sequence, tokens: Tokens) -> None:
        """Add tokens. If the last block is shared, the sequence gets a new one, and a copy into it is pending."""
        self._check([sequence], "gpu")
        words = as_tokens(tokens)
        if len(sequence) + len(words) > MAX_TOKENS:
            raise InvalidRequest(f"{len(sequence) + len(words)} tokens are more than the limit of {MAX_TOKENS}")
        table = sequence.block_ids
        added = self._blocks_for(len(sequence) + len(words)) - len(table)
        unshare = bool(len(words) and len(sequence) % self.block_tokens and self._gpu.references[table[-1]] > 1)
        self._make_room("gpu", added + unshare)
        if unshare:
            shared, table[-1] = table[-1], self._copy_of(table[-1])
            self._gpu.release(shared)
        table += [self._gpu.take() for _ in range(added)]
        sequence._extend(words)

    def fork(self, sequence: Sequence) -> Sequence:
        """A twin that shares the computed blocks. Uncomputed tokens get blocks of its own, so fork after prefill."""
        self._check([sequence], "gpu")
        table, computed = sequence.block_ids, sequence.computed_tokens
        shared = len(table) if computed == len(sequence) else computed // self.block_tokens
        self._make_room("gpu", len(table) - shared)
        twin = sequence._copy()
        for block in table[:shared]:
            self._gpu.share(block)
        for at in range(shared, len(table)):
            twin.block_ids[at] = self._copy_of(table[at]) if at * self.block_tokens < computed else self._gpu.take()
        self._sequences.add(twin)
        return twin

    def drain_copies(self) -> list[tuple[int, int]]:
        """Make the pending copies, and return them as (source, target). Call it before each run of the model."""
        pairs = [(source, target) for target, source in self._copies.items()]
        self._pages.copy("gpu", "gpu", pairs)
        self._copies.clear()
        for source, _ in pairs:
            self._gpu.unpin(source)
        return pairs

    def mark_computed(self, sequence: Sequence, tokens: int | None = None) -> None:
        """The KV of the first `tokens` (all by default) is written. Ids may change, as equal blocks merge."""
        self._check([sequence], "gpu")
        before, tokens = sequence.computed_tokens, len(sequence) if tokens is None else tokens
        if not isinstance(tokens, int) or not before <= tokens <= len(sequence):
            raise InvalidRequest(f"tokens is {tokens!r}; the sequence has {len(sequence)}, and {before} are computed")
        if tokens > before and sequence.block_ids[before // self.block_tokens] in self._copies:
            raise InvalidRequest("the sequence's last block awaits a copy; call drain_copies() before the model runs")
        self._advance(sequence, tokens)
        if self._cluster:
            self._cluster.collect()
            self._cluster.store(sequence, before)
        self._slide(sequence, tokens)

    def free(self, *sequences: Sequence) -> None:
        """End sequences. Their full, computed blocks stay cached until they are evicted."""
        self._check(sequences)
        self._sequences.difference_update(sequences)
        self._release(sequences)
        for sequence in sequences:
            sequence.block_ids = []

    def swap(self, sequences: Iterable[Sequence], device: Device) -> dict[int, int]:
        """Move sequences to `device`, where they share what they shared before. Returns each block's new id."""
        moving = list(sequences)
        other, kept, copied = self._plan_swap(moving, device)
        source, target = self._pools[other], self._pools[device]
        self._make_room(device, len(copied), kept.values())
        for block in kept.values():  # before any is taken, which might evict them
            target.share(block)
        mapping = kept | {block: target.take() for block in copied}
        pending = self._copies if other == "gpu" else {}
        self._pages.copy(other, device, [(pending.get(block, block), mapping[block]) for block in copied])
        for block in copied:
            if content := source.hashes[block]:
                target.offer(mapping[block], content)
        self._release(moving)
        for sequence in moving:
            sequence.device = device
            sequence.block_ids = [mapping.get(block, NULL_BLOCK) for block in sequence.block_ids]
            for block in sequence.block_ids:
                target.share(block)
        for block in mapping.values():
            target.release(block)
        return mapping

    def publish(self, sequence: Sequence, **options: Any) -> "Future[str | None]":
        """Hand a computed sequence off: a future of a ticket for another allocator. It may be freed at once."""
        self._check([sequence], "gpu")
        if not self._cluster or sequence.computed_tokens < len(sequence):
            raise InvalidRequest("only a computed sequence can be published, and only after attach()")
        return self._cluster.publish(sequence, **options)

    def flush(self) -> None:
        """Wait until what was computed so far is stored in the cluster."""
        if self._cluster:
            self._cluster.collect(block=True)

    def reset(self) -> None:
        """Forget every cached block, here but not in the cluster."""
        if self._sequences:
            raise InvalidRequest(f"{len(self._sequences)} sequences still use blocks; free them first")
        self.flush()
        for pool in self._pools.values():
            pool.reset()
        self._asked_tokens = self._hit_tokens = 0

    def total_blocks(self, device: Device = "gpu") -> int:
        return self._pool(device).total

    def free_blocks(self, device: Device = "gpu") -> int:
        """Cached blocks that nobody uses count as free."""
        if self._cluster:
            self._cluster.collect()
        return self._pool(device).free

    def cached_prefix(self, hashes: list[bytes], device: Device = "gpu") -> list[int]:
        """The blocks of the longest prefix of `hashes` that the device can serve."""
        cached = self._pool(device).cached
        hit = self._window.hit(hashes, cached)
        return [NULL_BLOCK] * hit.start + [cached[hashes[at]] for at in hit]

    def common_prefix(self, sequences: Iterable[Sequence]) -> list[int]:
        """The leading full, computed blocks that all the sequences share."""
        group = list(sequences)
        if not group:
            return []
        self._check(group, group[0].device)
        full = min(sequence.computed_tokens for sequence in group) // self.block_tokens
        columns = zip(*(sequence.block_ids[:full] for sequence in group), strict=True)
        return [blocks[0] for blocks in takewhile(lambda blocks: len(set(blocks)) == 1, columns)]

    def swap_cost(self, sequences: Iterable[Sequence], device: Device) -> int:
        """How many of the device's free blocks a swap would take."""
        _, kept, copied = self._plan_swap(list(sequences), device)
        return len(copied) + self._pools[device].cost(kept.values())

    @property
    def hit_rate(self) -> float:
        """The share of allocated prompts' tokens that were found cached, here or in the cluster."""
        return self._hit_tokens / max(self._asked_tokens, 1)

    def _place(self, sequence: Sequence) -> None:
        """Give a new sequence its blocks, with as long a prefix as the two devices have between them."""
        gpu, cpu, blocks = self._gpu, self._pools["cpu"], self._blocks_for(len(sequence))
        hit = self._window.hit(sequence.hashes[: blocks - 1], gpu.cached, cpu.cached)
        hashes = sequence.hashes[hit.start : hit.stop]
        shared = [gpu.cached[content] for content in hashes if content in gpu.cached]
        self._make_room("gpu", blocks - hit.start - len(shared), shared)
        for block in shared:  # before any is taken, which might evict them
            gpu.share(block)
        missing = [content for content in hashes if content not in gpu.cached]
        self._pages.copy("cpu", "gpu", [(cpu.cached[content], gpu.offer(gpu.take(), content)) for content in missing])
        sequence.block_ids = [NULL_BLOCK] * hit.start + [gpu.cached[content] for content in hashes]
        sequence.block_ids += [gpu.take() for _ in range(hit.stop, blocks)]
        sequence.computed_tokens, sequence.null_blocks = hit.stop * self.block_tokens, hit.start

    def _load(self, cluster: Cluster, sequence: Sequence, ticket: str | None) -> None:
        try:
            loaded = cluster.load(sequence, ticket)
        except InvalidRequest:
            self.free(sequence)
            raise
        # Blocks before the window were not loaded, so they must go before they are taken for computed.
        self._slide(sequence, loaded)
        self._advance(sequence, loaded)

    def _advance(self, sequence: Sequence, tokens: int) -> None:
        table = sequence.block_ids
        first = max(sequence.computed_tokens // self.block_tokens, sequence.null_blocks)
        for at in range(first, tokens // self.block_tokens):
            table[at] = self._gpu.offer(table[at], sequence.hashes[at])
        sequence.computed_tokens = tokens

    def _slide(self, sequence: Sequence, computed_tokens: int) -> None:
        """Let go of the blocks that have left the window."""
        blocks = self._window.first_block(computed_tokens)
        for at in reversed(range(sequence.null_blocks, blocks)):
            self._gpu.release(sequence.block_ids[at])
            sequence.block_ids[at] = NULL_BLOCK
        sequence.null_blocks = max(sequence.null_blocks, blocks)

    def _release(self, sequences: Iterable[Sequence]) -> None:
        """Deepest blocks first, so that of blocks that become idle together, those are evicted first."""
        by_depth: dict[int, list[tuple[Pool, int]]] = {}
        for sequence in sequences:
            for depth, block in enumerate(sequence.block_ids):
                by_depth.setdefault(depth, []).append((self._pools[sequence.device], block))
        for held in reversed(by_depth.values()):
            for pool, block in held:
                pool.release(block)
                if pool is self._gpu and block in self._copies and not pool.references[block]:
                    pool.unpin(self._copies.pop(block))

    def _copy_of(self, block: int) -> int:
        # A block that awaits its own copy has no contents yet, but its source has.
        source, target = self._copies.get(block, block), self._gpu.take()
        self._gpu.pin(source)
        self._copies[target] = source
        return target

    def _plan_swap(self, sequences: list[Sequence], device: Device) -> tuple[Device, dict[int, int], list[int]]:
        """The other device, its blocks that have an equal on this one, and those that must be copied."""
        cached = self._pool(device).cached
        other: Device = "cpu" if device == "gpu" else "gpu"
        self._check(sequences, other)
        hashes = self._pools[other].hashes
        blocks = dict.fromkeys(block for sequence in sequences for block in sequence.block_ids[sequence.null_blocks :])
        kept = {block: cached[content] for block in blocks if (content := hashes[block]) and content in cached}
        return other, kept, [block for block in blocks if block not in kept]

    def _make_room(self, device: Device, blocks: int, shared: Iterable[int] = ()) -> None:
        pool = self._pools[device]
        if blocks + pool.cost(shared) > pool.free:
            self.flush()
            if (needed := blocks + pool.cost(shared)) > pool.free:
                raise OutOfBlocks(f"{needed} {device} blocks are needed, and {pool.free} of {pool.total} are free")

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def _pool(self, device: Device) -> Pool:
        if device not in self._pools:
            raise InvalidRequest(f"device is {device!r}; give 'gpu' or 'cpu'")
        return self._pools[device]

    def _check(self, sequences: "list[Sequence] | tuple[Sequence, ...]", device: Device | None = None) -> None:
        for sequence in sequences:
            if not isinstance(sequence, Sequence) or sequence not in self._sequences:
                raise InvalidRequest("that is not a sequence of this allocator, or it has been freed")
            if device and sequence.device != device:
                raise InvalidRequest(f"{sequence!r} must be on the {device} for this")
        if len(sequences) > 1 and len(set(sequences)) < len(sequences):
            raise InvalidRequest("a sequence is given twice")


def _check_positive(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise InvalidRequest(f"{name} is {value!r}; it must be a positive integer")
