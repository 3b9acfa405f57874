"""Sorts keys into kinds, by what a node can see. `ReuseModel` learns what each kind is worth.

A request that goes on from where an earlier one ended is that one's next turn, and they are one conversation. Any
other request is a first turn, and whatever it has in common with earlier ones is a shared prefix.
"""

from bisect import bisect_right
from typing import NamedTuple

_TURNS = (1, 2, 4, 8)
_NEW_KEYS = (2, 4, 16, 64)
_MAX_LEVEL = 5
_SHARED = len(_NEW_KEYS) + 1

SHAPE = (_MAX_LEVEL + 1, _SHARED + 1, 2)
"""How many values each of a kind's features has."""


class Kind(NamedTuple):
    level: int
    """Grows with a conversation's turns, and with each conversation that branches from a shared prefix."""
    growth: int
    """How many keys the conversation's latest request added. A shared prefix has a value of its own."""
    reused: int
    """1 if an earlier request had this key too."""


UNANNOUNCED = Kind(0, _SHARED, 0)
"""Chunks that came with no lookup or store, such as prefetched ones."""


def new_kind(turn: int, new_keys: int) -> Kind:
    """The kind of the keys that a request adds."""
    return Kind(bisect_right(_TURNS, turn), bisect_right(_NEW_KEYS, new_keys), 0)


def reused_kind(previous: Kind, added: Kind) -> Kind:
    """What a key becomes when a request, whose own keys are of the kind `added`, uses it again."""
    if added.level and previous.growth != _SHARED:
        return Kind(added.level, added.growth, 1)
    return Kind(min(previous.level + 1, _MAX_LEVEL), _SHARED, 1)
