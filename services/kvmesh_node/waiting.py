"""Waiting on the loop for something to change."""

import asyncio
import time
from collections.abc import Awaitable


async def by_deadline(awaited: Awaitable[object], deadline: float) -> bool:
    """Whether it finished by `deadline`, on the monotonic clock. If not, it is cancelled."""
    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            await awaited
    except TimeoutError:
        return False
    return True


class Signal:
    """Wakes all that are waiting now. Each then checks its own condition."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, deadline: float) -> bool:
        return time.monotonic() < deadline and await by_deadline(self._event.wait(), deadline)
