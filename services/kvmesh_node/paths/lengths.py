"""How long a hit is, given which chunks each shard and layer group has."""

from collections.abc import Sequence

import numpy as np


def servable_lengths(rows: Sequence[bytes | bytearray], trailing: Sequence[int | None]) -> Sequence[int]:
    """Every length, in chunks and ascending, that all the namespaces can serve.

    A row has a byte for each chunk, 0 if it is absent. Its namespace needs a prefix's last `trailing` chunks, or all.
    """
    longest = len(rows[0])
    for row, needed in zip(rows, trailing, strict=True):
        if needed is None and (gap := row.find(0, 0, longest)) >= 0:
            longest = gap
    if not any(trailing):
        return range(1, longest + 1)
    ends = np.arange(1, longest + 1)
    servable = np.ones(longest, bool)
    for row, needed in zip(rows, trailing, strict=True):
        if needed is not None:
            last_gap = np.maximum.accumulate(np.where(np.frombuffer(row, np.uint8)[:longest], 0, ends))
            servable &= ends - last_gap >= np.minimum(ends, needed)
    lengths: list[int] = ends[servable].tolist()
    return lengths
