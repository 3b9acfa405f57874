"""Learns how soon keys of each kind are used again, and from that what a cached one is worth.

Time is counted in ticks. For each kind and age we count the keys that were waiting and the keys that were used, which
gives the chance of a use at that age. Keys that are still waiting count too, so the estimate is sound from the start.
"""

import numpy as np
import numpy.typing as npt

HORIZON_TICKS = 512
_HALF_LIFE_TICKS = 512
_REFIT_TICKS = 4

# Ages share a bucket more widely as they grow.
_STARTS = np.unique(np.geomspace(1, HORIZON_TICKS, 20).round().astype(int))[:-1] - 1
_WIDTHS = np.diff(_STARTS, append=HORIZON_TICKS)
_BUCKET_OF_AGE: list[int] = np.repeat(np.arange(len(_STARTS)), _WIDTHS).tolist()

# A kind starts out like the average, as if we had already seen this many requests of it.
_PRIOR_REQUESTS = 4


class ReuseModel:
    def __init__(self, kinds: int) -> None:
        self.tick = 0
        self._waiting = np.zeros((kinds, HORIZON_TICKS))  # By age.
        self._exposure = np.zeros((kinds, len(_STARTS)))  # Key-ticks spent waiting, by age bucket.
        self._uses = np.zeros_like(self._exposure)
        self._densities: list[list[float]] = self._uses.tolist()
        self._fitted_at = 0
        self._keys = self._requests = 1

    def enter(self, kind: int, keys: int) -> None:
        self._waiting[kind, 0] += keys
        self._keys += keys
        self._requests += 1

    def leave(self, kind: int, tick: int, keys: int, *, used: bool) -> None:
        """Keys that entered at `tick` were used again, or else will no longer be watched."""
        age = self.tick - tick
        if age < HORIZON_TICKS:
            self._waiting[kind, age] -= keys
            if used:
                self._uses[kind, _BUCKET_OF_AGE[age]] += keys
                self._exposure[kind, _BUCKET_OF_AGE[age]] += keys / 2

    def advance(self, ticks: int) -> None:
        ticks = min(ticks, HORIZON_TICKS)
        self._exposure += np.add.reduceat(self._waiting, _STARTS, axis=1) * ticks
        self._waiting[:, ticks:] = self._waiting[:, :-ticks]
        self._waiting[:, :ticks] = 0
        self.tick += ticks
        if self.tick - self._fitted_at >= _REFIT_TICKS:
            self._fit()

    def density(self, kind: int, tick: int) -> float:
        """The uses to expect for each tick that we go on keeping a key that entered at `tick`."""
        age = self.tick - tick
        return self._densities[kind][_BUCKET_OF_AGE[age]] if age < HORIZON_TICKS else -1.0

    def _fit(self) -> None:
        decay = 0.5 ** ((self.tick - self._fitted_at) / _HALF_LIFE_TICKS)
        self._fitted_at = self.tick
        self._uses *= decay
        self._exposure *= decay
        average = self._uses.sum(axis=0) / (self._exposure.sum(axis=0) + 1)
        prior = _PRIOR_REQUESTS * self._keys / self._requests * _WIDTHS
        self._densities = _best_densities((self._uses + average * prior) / (self._exposure + prior)).tolist()


def _best_densities(rates: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    """From each age, the most uses per tick that keeping a key up to any later age would earn (its Gittins index)."""
    rates = np.maximum(rates, 1e-12)
    used = -np.expm1(-rates * _WIDTHS)
    best, earned, spent, surviving = rates.copy(), np.zeros_like(rates), np.zeros_like(rates), np.ones_like(rates)
    for step in range(len(_STARTS)):
        starts = np.s_[:, : len(_STARTS) - step]
        gain = surviving[starts] * used[:, step:]
        earned[starts] += gain
        spent[starts] += gain / rates[:, step:]
        surviving[starts] -= gain
        np.maximum(best[starts], earned[starts] / spent[starts], out=best[starts])
    return best
