"""Jobs that stand or fall together."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def until_first(*jobs: Coroutine[Any, Any, None]) -> None:
    """Run the jobs until one of them ends, end the others, and raise whatever that one raised."""
    running = [asyncio.create_task(job) for job in jobs]
    try:
        ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    for task in ended:
        if not task.cancelled():
            task.result()
