"""Going by TCP for a while, when a peer's UCX writes do not arrive. A firewall may block UCX's ports alone."""

import logging
import time

log = logging.getLogger(__name__)

_FIRST_S = 10.0
_LONGEST_S = 600.0


class Detour:
    """Of one peer. Each detour is twice as long as the last, since trying UCX again may cost a miss."""

    def __init__(self) -> None:
        self._until_s = 0.0
        self._next_s = _FIRST_S

    @property
    def is_taken(self) -> bool:
        return time.monotonic() < self._until_s

    def ucx_failed(self) -> None:
        if not self.is_taken:
            log.warning(
                "Using TCP with a peer for %.0f s, since its UCX writes did not arrive; are its ports open?",
                self._next_s,
            )
            self._until_s = time.monotonic() + self._next_s
            self._next_s = min(2 * self._next_s, _LONGEST_S)

    def ucx_worked(self) -> None:
        self._until_s, self._next_s = 0.0, _FIRST_S
