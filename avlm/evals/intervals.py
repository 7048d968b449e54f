"""Means with 95% intervals, for rows that are clustered by clip.

A proportion gets the interval of Korn and Graubard (1998): Clopper and Pearson's, at the number of independent rows
that the sample is worth. A mean of whole numbers is a sum of proportions, one for each step of its scale, so their
limits are combined by MOVER, the method of variance estimates recovery (Zou and Donner, 2008).
"""

from collections.abc import Hashable, Sequence
from math import comb
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit  # scipy.stats has the same quantiles, and is slow to import

TAIL = 0.025  # the chance that the truth lies beyond one end
_NO_VARIANCE = 1e-20  # above what rounding leaves, and below what one row in millions adds


class Estimate(NamedTuple):
    """A mean and its 95% interval."""

    mean: float | None  # no rows have none
    interval: tuple[float, float] | None  # one clip can't tell how clips vary


def estimate_mean(
    values: Sequence[int] | np.ndarray,
    clips: Sequence[Hashable],
    limits: tuple[int, int] = (0, 1),
    weights: Sequence[float] | None = None,
    tail: float = TAIL,
) -> Estimate:
    """The mean of whole numbers that lie within `limits`. A row without a clip is a cluster of its own."""
    if not len(values):
        return Estimate(None, None)
    numbers: dict[Hashable, int] = {}
    owners = np.array([numbers.setdefault(clip or place, len(numbers)) for place, clip in enumerate(clips)])
    value = np.asarray(values, dtype=float)
    weight = np.ones(len(value)) if weights is None else np.asarray(weights)
    mean = float(np.average(value, weights=weight))
    if len(numbers) < 2:
        return Estimate(mean, None)

    lowest, highest = limits
    # By clip and step: the weight of the rows that reach that step. The mean is `lowest` plus the steps' shares.
    reached = np.column_stack([np.bincount(owners, weight * (value > step)) for step in range(lowest, highest)])
    sizes = np.bincount(owners, weight)
    shares = (reached.sum(axis=0) / sizes.sum()).clip(0, 1)
    shifts = _jackknife(reached, sizes)
    covariance = shifts.T @ shifts
    freedom = _degrees_of_freedom(shifts.sum(axis=1))
    worth = _effective_rows(shares, covariance.diagonal(), freedom, weight, sizes, tail)
    low, high = _clopper_pearson(shares, worth, tail)
    correlation = _correlation(covariance)
    below, above = (float(np.sqrt(margins @ correlation @ margins)) for margins in (shares - low, high - shares))
    return Estimate(mean, (max(float(lowest), mean - below), min(float(highest), mean + above)))


def tail_among(runs: int) -> float:
    """Bonferroni's tail for all pairs of so many runs. Then the intervals hold together, whichever run wins."""
    return TAIL / comb(runs, 2)


def _jackknife(reached: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """How far each share moves when each clip is left out, scaled so that the squares add up to its variance."""
    totals, clips = reached.sum(axis=0), len(sizes)
    shifts = (totals - reached) / (sizes.sum() - sizes)[:, None] - totals / sizes.sum()
    return shifts * np.sqrt((clips - 1) / clips)


def _degrees_of_freedom(shifts: np.ndarray) -> float:
    """Satterthwaite's. They are few if the variance rests on a few clips: large ones, or the only ones with errors."""
    if (shifts**2).sum() <= _NO_VARIANCE:
        return 0
    return min(_kish_count(shifts**2), len(shifts) - 1)


def _effective_rows(
    shares: np.ndarray, variances: np.ndarray, freedom: float, weights: np.ndarray, sizes: np.ndarray, tail: float
) -> np.ndarray:
    """The independent rows that the sample is worth for each share: at most its rows, and at least one a clip."""
    rows, clips = _kish_count(weights), _kish_count(sizes)
    if not freedom:  # nothing shows how alike a clip's rows are
        return np.full_like(shares, clips)
    worth = np.divide(shares * (1 - shares), variances, out=np.full_like(shares, rows), where=variances > _NO_VARIANCE)
    discount = min(1, (stdtrit(len(weights) - 1, tail) / stdtrit(freedom, tail)) ** 2)
    return np.maximum(np.minimum(worth, rows) * discount, clips)


def _kish_count(weights: np.ndarray) -> float:
    """The number of equal weights that would give a mean as steady as these do."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def _clopper_pearson(shares: np.ndarray, rows: np.ndarray, tail: float) -> tuple[np.ndarray, np.ndarray]:
    hits, misses = rows * shares, rows * (1 - shares)
    low = np.where(hits > 0, betaincinv(hits, misses + 1, tail), 0)
    high = np.where(misses > 0, betaincinv(hits + 1, misses, 1 - tail), 1)
    return low, high


def _correlation(covariance: np.ndarray) -> np.ndarray:
    """The shares' correlations. None is taken as negative, or a few clips could cancel each other's doubt by luck."""
    is_flat = covariance.diagonal() <= _NO_VARIANCE
    spread = np.sqrt(np.where(is_flat, 1, covariance.diagonal()))
    correlation = (covariance / np.outer(spread, spread)).clip(0, 1)
    # Steps that no row has crossed would all be crossed by the same unseen row.
    return np.where(np.outer(is_flat, is_flat), 1, correlation)
