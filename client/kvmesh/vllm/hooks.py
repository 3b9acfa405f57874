"""What vLLM does not tell a connector: which worker it serves, and when weights, adapters or the pool change."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from vllm.v1.worker.worker_base import WorkerBase

from kvmesh.vllm.uncached import Uncacheable


def calling_worker() -> WorkerBase:
    """The worker that is setting up its KV cache, further up the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), WorkerBase):
            return caller
        frame = frame.f_back
    raise Uncacheable("its weights are out of reach, since no vLLM worker set up the connector")


def around_calls(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Call `wrapper(method, ...)` in place of a method of this one object, if it has such a method."""
    if (method := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.update_wrapper(functools.partial(wrapper, method), method))
