"""Learns how soon keys of each kind are used again, and from that what a cached one is worth.

Time is counted in ticks. For each kind and age we count the keys that were waiting and the keys that were used, which
gives the rate of uses at that age. Keys that are still waiting count too, so the estimate is sound from the start.
"""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from kvmesh_node.core.kinds import SHAPE, Kind

HORIZON_TICKS = 512
_HALF_LIFE_TICKS = 2048
_REFIT_TICKS = 4

# Ages share a bucket more widely as they grow.
_STARTS = np.unique(np.geomspace(1, HORIZON_TICKS, 20).round().astype(int))[:-1] - 1
_WIDTHS = np.diff(_STARTS, append=HORIZON_TICKS)
_BUCKET_OF_AGE = np.repeat(np.arange(len(_STARTS)), _WIDTHS)

# An estimate leans on a coarser one until it rests on about this many requests.
_PRIOR_REQUESTS = 4
# Until the data says otherwise, what has been used often will be used again.
_HUNCH = (1.0 + np.indices((*SHAPE, 1))[0]).astype(np.float64)
# Estimates are noisy, so we favour the young: a small difference in worth leaves the order of LRU as it is.
_RECENCY = 1 / np.sqrt(np.arange(HORIZON_TICKS) + 4.0)

_Table: TypeAlias = npt.NDArray[np.float64]


class ReuseModel:
    def __init__(self) -> None:
        self.tick = 0
        self._waiting = np.zeros((*SHAPE, HORIZON_TICKS))  # Keys, by kind and age.
        self._exposure = np.zeros((*SHAPE, len(_STARTS)))  # Ticks that keys spent waiting, by kind and age bucket.
        self._uses = np.zeros_like(self._exposure)
        self._worth = np.zeros_like(self._waiting)
        self._fitted_at = 0
        # A request's keys are used together, so they are one observation, not many. These give its typical size.
        self._keys = self._keys_squared = 1.0

    def enter(self, kind: Kind, keys: int) -> None:
        self._waiting[*kind, 0] += keys

    def leave(self, kind: Kind, tick: int, keys: int, *, used: bool) -> None:
        """Keys that entered at `tick` were used again, or else will no longer be watched."""
        age = self.tick - tick
        if age >= HORIZON_TICKS:
            return
        self._waiting[*kind, age] -= keys
        if used:
            cell = (*kind, _BUCKET_OF_AGE[age])
            self._uses[cell] += keys
            self._exposure[cell] += keys / 2
            self._keys += keys
            self._keys_squared += keys * keys

    def advance(self, ticks: int) -> None:
        ticks = min(ticks, HORIZON_TICKS)
        self._exposure += np.add.reduceat(self._waiting, _STARTS, axis=-1) * ticks
        self._waiting[..., ticks:] = self._waiting[..., :-ticks]
        self._waiting[..., :ticks] = 0
        self.tick += ticks
        if self.tick - self._fitted_at >= _REFIT_TICKS:
            self._fit()

    def worth(self, kind: Kind, tick: int) -> float:
        """Of keeping a key that entered at `tick`, for each tick that it stays."""
        age = self.tick - tick
        return self._worth.item(*kind, age) if age < HORIZON_TICKS else -1.0

    def _fit(self) -> None:
        decay = 0.5 ** ((self.tick - self._fitted_at) / _HALF_LIFE_TICKS)
        self._fitted_at = self.tick
        self._uses *= decay
        self._exposure *= decay
        rates = _rates(self._uses, self._exposure, _PRIOR_REQUESTS * self._keys_squared / self._keys)
        self._worth = _densities(rates)[..., _BUCKET_OF_AGE] * _RECENCY


def _rates(uses: _Table, exposure: _Table, prior_keys: float) -> _Table:
    """Start from one curve over age. Scale it by each feature, then by kind, then by cell, as far as the data bears."""
    features, age = set(range(len(SHAPE))), len(SHAPE)
    rates: _Table = _HUNCH * (uses.sum(tuple(features)) + 1e-6) / ((exposure * _HUNCH).sum(tuple(features)) + 1)
    steps = [((*(features - {one}), age), prior_keys / 4) for one in features]
    for pooled, prior in [*steps, ((age,), prior_keys), ((), prior_keys)]:
        rates *= (uses.sum(pooled, keepdims=True) + prior) / ((exposure * rates).sum(pooled, keepdims=True) + prior)
    return rates


def _densities(rates: _Table) -> _Table:
    """From each age, the most uses a tick that keeping a key up to any later age would earn (its Gittins index)."""
    rates = np.maximum(rates, 1e-12).T.copy()  # Age first, so that the slices below are contiguous.
    used = -np.expm1(-rates.T * _WIDTHS).T
    best, earned, spent, surviving = rates.copy(), np.zeros_like(rates), np.zeros_like(rates), np.ones_like(rates)
    for step in range(len(_STARTS)):
        ages = slice(len(_STARTS) - step)
        gain = surviving[ages] * used[step:]
        earned[ages] += gain
        spent[ages] += gain / rates[step:]
        surviving[ages] -= gain
        np.maximum(best[ages], earned[ages] / spent[ages], out=best[ages])
    return best.T
