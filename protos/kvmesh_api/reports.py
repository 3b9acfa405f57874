"""The bounds and pace of a node's Report stream, which the node and the controller must agree on."""

ID_BYTES = 8
MAX_ENTRY_IDS = 4096
"""So that building or applying one journal entry takes a loop a millisecond or two."""
MAX_DESCRIPTION_BYTES = 256 << 10
"""For a node's models, and again for its engines."""

HEARTBEAT_S = 1.0
MEMBER_TTL_S = 8
"""Longer than a failover, and short enough that a dead node is gone within 10 s."""
