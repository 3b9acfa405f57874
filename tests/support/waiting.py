"""Waiting on a condition."""

import time


def until(condition, timeout_s=20, step_s=0.01):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {condition.__code__}"
        time.sleep(step_s)
    return value
