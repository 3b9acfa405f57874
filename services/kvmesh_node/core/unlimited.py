"""The hit rate that a cache would have if it never evicted: the most that more memory could buy."""

from collections.abc import Sequence

MAX_SAMPLES = 1 << 15


class UnlimitedCache:
    """Remembers a sample of the stored keys, chosen by hash, and halves the sample whenever it is full.

    It estimates misses, not hits. Misses are spread over many keys, while one system prompt can have half the hits.
    """

    def __init__(self) -> None:
        self._sample: set[int] = set()
        self._mask = 0
        self._asked = 0
        self._missed = 0

    def looked_up(self, keys: Sequence[bytes], hit_chunks: int = 0) -> None:
        """The first `hit_chunks` did hit, perhaps on a peer, so they count as stored."""
        self._asked += len(keys)
        self._missed += len(self._sampled(keys[hit_chunks:]) - self._sample) * (self._mask + 1)
        # We learn prefixes whole, so if we know one key we know all before it.
        for last in reversed(range(hit_chunks)):
            if not (code := hash(keys[last])) & self._mask:
                if code not in self._sample:
                    self.stored(keys[: last + 1])
                break

    def stored(self, keys: Sequence[bytes]) -> None:
        self._sample |= self._sampled(keys)
        while len(self._sample) > MAX_SAMPLES:
            self._mask = 2 * self._mask + 1
            self._sample = {code for code in self._sample if not code & self._mask}

    @property
    def hit_rate(self) -> float:
        return max(0.0, 1 - self._missed / self._asked) if self._asked else 0.0

    def _sampled(self, keys: Sequence[bytes]) -> set[int]:
        mask = self._mask
        return {code for code in map(hash, keys) if not code & mask}
