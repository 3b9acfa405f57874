"""The bounds of transfers between nodes."""

import os

STALL_S = 3.0
"""A transfer fails after this long without progress."""
HEARTBEAT_S = 1.0

TCP_STREAMS = min(max(len(os.sched_getaffinity(0)), 2), 8)
"""Connections that one fetch uses at once."""
MAX_INBOUND_CONNECTIONS = 256
MAX_OUTBOUND_CONNECTIONS = 128
"""As many again may be idle."""
MAX_FETCHES_SERVED = 1024
