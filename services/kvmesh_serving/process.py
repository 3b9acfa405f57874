"""Runs a server as the whole of a process."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Awaitable, Callable

import uvloop

from kvmesh_serving.logs import LogFormat, configure_logs

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(serve: Callable[[asyncio.Event], Awaitable[None]], log_format: LogFormat = "text") -> None:
    """Run `serve` until it returns. SIGTERM or SIGINT sets its event, and a second one ends the process at once."""
    configure_logs(log_format)
    # Each client and peer costs a few descriptors, and the usual soft limit is only 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # An index of millions of objects takes a second to scan and holds no garbage, so full collections must be rare.
    gc.freeze()
    gc.set_threshold(10_000, 10, 100)
    uvloop.run(_serve_until_signal(serve))


async def _serve_until_signal(serve: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        log.info("stopping on %s", number.name)
        stop.set()
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, on_signal, number)
    await serve(stop)
