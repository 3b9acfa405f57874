"""Sorts the keys of a request into kinds, by what a node can see. `ReuseModel` learns what each kind is worth.

A request that goes on from where an earlier one ended is that one's next turn. Any other is a first turn, and
whatever it has in common with earlier ones is a shared prefix.
"""

from bisect import bisect_right

_TURNS = (1, 2, 4, 8)
_NEW_KEYS = (2, 4, 16, 64)
_SHARES = 6

_OWN_KINDS = (len(_TURNS) + 1) * (len(_NEW_KEYS) + 1)
UNANNOUNCED = _OWN_KINDS + _SHARES
"""Chunks that came with no lookup or store, such as prefetched ones."""
KINDS = UNANNOUNCED + 1


def own_kind(turn: int, new_keys: int) -> int:
    """The kind of the keys that belong to one conversation, by its latest request."""
    return bisect_right(_TURNS, turn) * (len(_NEW_KEYS) + 1) + bisect_right(_NEW_KEYS, new_keys)


def is_shared(kind: int) -> bool:
    return _OWN_KINDS <= kind < UNANNOUNCED


def shared_kind(previous: int) -> int:
    """The kind of a key that one more conversation has branched from."""
    return min(previous + 1, UNANNOUNCED - 1) if is_shared(previous) else _OWN_KINDS
