"""Means with 95% intervals. A clip's rows rise and fall together, so whole clips are resampled, not rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
_AT_ONCE = 100  # bounds the memory


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # one clip can't tell how clips vary


def estimate_mean(
    values: Sequence[float],
    clips: Sequence[str | None],
    limits: tuple[float, float] = (0, 1),
    weights: Sequence[float] | None = None,
) -> Estimate:
    """`limits` are the lowest and highest possible values. A row without a clip stands alone; no rows give 0."""
    if not len(values):
        return Estimate(0.0, None)
    numbers: dict[str | int, int] = {}
    owners = [numbers.setdefault(clip or place, len(numbers)) for place, clip in enumerate(clips)]
    weight = np.ones(len(values)) if weights is None else np.divide(weights, np.mean(weights))
    totals = np.column_stack([np.bincount(owners, weight * np.asarray(values)), np.bincount(owners, weight)])
    mean = float(totals[:, 0].sum() / totals[:, 1].sum())
    if len(totals) < 2:
        return Estimate(mean, None)
    low, high = np.quantile(_resample(totals, mean, limits), [0.025, 0.975]).clip(*limits)
    return Estimate(mean, (min(float(low), mean), max(float(high), mean)))


def _resample(totals: np.ndarray, mean: float, limits: tuple[float, float]) -> np.ndarray:
    """`totals` has each clip's sum and count."""
    random, clips = np.random.default_rng(0), len(totals)
    # Clips with equal totals are interchangeable, so it is enough to draw how many of each kind a resample has.
    kinds, counts = np.unique(totals, axis=0, return_counts=True)
    batches = [random.multinomial(clips, counts / clips, _AT_ONCE) @ kinds for _ in range(RESAMPLES // _AT_ONCE)]
    sums, rows = np.concatenate(batches).T
    # Few clips understate their own spread. This is the widening of Student's t.
    means = mean + (sums / rows - mean) * np.sqrt(clips / random.chisquare(clips - 1, RESAMPLES))
    # No resample holds a kind of clip that the sample missed. A few imagined rows at each limit stand in for those,
    # and keep "all 12 right" from looking certain. Their number was chosen by the simulations in the tests.
    imagined = random.exponential(np.sqrt(totals[:, 1].mean()), size=(RESAMPLES, 2))
    return (means * rows + imagined @ limits) / (rows + imagined.sum(axis=1))
