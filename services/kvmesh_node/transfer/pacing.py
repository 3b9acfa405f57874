"""Keeping BBR off data connections. It paces packets with timers, which costs more CPU than moving the bytes."""

import contextlib
import os
import socket


def unpace(connection: socket.socket) -> None:
    """Reno is the one algorithm that every kernel has and lets any process choose."""
    if connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def unpace_all() -> None:
    """For UCX, which has no such setting and does not show its sockets."""
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed meanwhile, or not a TCP socket
            if os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                with socket.fromfd(int(fd), socket.AF_INET, socket.SOCK_STREAM) as connection:
                    unpace(connection)
