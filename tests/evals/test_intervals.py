"""Intervals against exact values, and seeded simulations in which the true value is known."""

import numpy as np
import pytest

from avlm.evals.intervals import estimate_mean

TRIALS = 400
LEAST_COVERAGE = 0.95 - 3 * np.sqrt(0.95 * 0.05 / TRIALS)  # three standard errors of the simulation


def draw_clips(random, count, rate, sizes=None):
    """Clips of 4 to 30 rows that differ in difficulty, so that a clip's rows correlate by 0.25."""
    clips = np.repeat(np.arange(count), random.integers(4, 31, count) if sizes is None else sizes)
    return clips, random.beta(3 * rate, 3 * (1 - rate), count)[clips]


def names(clips):
    return clips.astype(str).tolist()


def accuracy(random, count, rate):
    clips, chances = draw_clips(random, count, rate)
    return estimate_mean(random.random(len(clips)) < chances, names(clips)), rate


def unequal_clips(random, count, rate):
    """One clip in ten has 60 rows, and the others 3."""
    clips, chances = draw_clips(random, count, rate, np.where(np.arange(count) % 10, 3, 60))
    return estimate_mean(random.random(len(clips)) < chances, names(clips)), rate


def macro(random, count, rate):
    """A fifth of the rows are of a class that is half as easy."""
    clips, chances = draw_clips(random, count, rate)
    is_rare = random.random(len(clips)) < 0.2
    hits = random.random(len(clips)) < chances / (1 + is_rare)
    weights = 1 / np.where(is_rare, is_rare.sum(), (~is_rare).sum())
    return estimate_mean(hits, names(clips), weights=weights), 0.75 * rate


def difference(random, count, rate):
    """The second run keeps a share of each clip's chances: 90% on average, with most of the loss in a few clips."""
    clips, chances = draw_clips(random, count, rate)
    first, second = (random.random(len(clips)) < share * chances for share in (1, random.beta(1.8, 0.2, count)[clips]))
    return estimate_mean(1 * first - second, names(clips), (-1, 1)), 0.1 * rate


def no_difference(random, count, rate):
    clips, chances = draw_clips(random, count, rate)
    first, second = (random.random(len(clips)) < chances for _ in range(2))
    return estimate_mean(1 * first - second, names(clips), (-1, 1)), 0


def draw_scores(random, chances):
    """A good answer gets 8 to 10, and a bad one 1 to 5."""
    good, bad = random.integers(8, 11, len(chances)), random.integers(1, 6, len(chances))
    return np.where(random.random(len(chances)) < chances, good, bad)


def score(random, count, rate):
    clips, chances = draw_clips(random, count, rate, random.integers(1, 6, count))
    return estimate_mean(draw_scores(random, chances), names(clips), (1, 10)), 3 + 6 * rate


def score_difference(random, count, rate):
    clips, chances = draw_clips(random, count, rate, random.integers(1, 6, count))
    gains = draw_scores(random, chances) - draw_scores(random, 0.9 * chances)
    return estimate_mean(gains, names(clips), (-9, 9)), 0.6 * rate


def clips_ignored(random, count, rate):
    clips, chances = draw_clips(random, count, rate)
    return estimate_mean(random.random(len(clips)) < chances, [None] * len(clips)), rate


SIMULATIONS = (accuracy, unequal_clips, macro, difference, no_difference, score, score_difference)


def simulate(simulation, count, rate, trials=TRIALS):
    """How often the interval held the truth, and its mean width over that of the estimates' own middle 95%."""
    random = np.random.default_rng(1998)
    results = [simulation(random, count, rate) for _ in range(trials)]
    means, lows, highs, truths = np.array([(mean, *interval, truth) for (mean, interval), truth in results]).T
    width = np.mean(highs - lows) / np.ptp(np.quantile(means, [0.025, 0.975]))
    return np.mean((lows <= truths) & (truths <= highs)), width


@pytest.mark.parametrize("simulation", SIMULATIONS)
@pytest.mark.parametrize(("clips", "rate"), [(5, 0.7), (30, 0.95)])
def test_intervals_hold_the_truth_95_times_in_100(simulation, clips, rate):
    assert simulate(simulation, clips, rate)[0] >= LEAST_COVERAGE


@pytest.mark.parametrize("simulation", [accuracy, difference, score_difference])
def test_with_many_clips_they_are_not_needlessly_wide(simulation):
    assert simulate(simulation, 100, 0.7, trials=200)[1] < 1.5


def test_ignoring_clips_would_not_hold_the_truth():
    assert simulate(clips_ignored, 50, 0.7, trials=100)[0] < 0.8


def test_independent_rows_that_all_agree_get_the_exact_binomial_bound():
    bound = 0.025 ** (1 / 12)
    assert estimate_mean([1] * 12, [None] * 12).interval == pytest.approx((bound, 1))
    assert estimate_mean([0] * 12, [None] * 12).interval == pytest.approx((0, 1 - bound))
    assert estimate_mean([0] * 12, [None] * 12, (-1, 1)).interval == pytest.approx((bound - 1, 1 - bound))
    assert estimate_mean([10] * 12, [None] * 12, (1, 10)).interval == pytest.approx((1 + 9 * bound, 10))


def test_a_scale_that_is_used_only_at_its_ends_is_a_proportion():
    hits, clips = [1, 1, 0, 1, 0, 0, 1, 1, 1, 1], list("aabbccddee")
    low, high = estimate_mean(hits, clips).interval
    scores = estimate_mean([1 + 9 * hit for hit in hits], clips, (1, 10))
    assert scores.interval == pytest.approx((1 + 9 * low, 1 + 9 * high))


def test_one_clip_gives_no_interval_and_no_rows_no_mean():
    assert estimate_mean([1, 0], ["a", "a"]) == (0.5, None)
    assert estimate_mean([], []) == (None, None)


if __name__ == "__main__":
    for shown in (*SIMULATIONS, clips_ignored):
        for true_rate in (0.7, 0.95, 0.99):
            cells = {
                count: "{:.1%} x{:.2f}".format(*simulate(shown, count, true_rate, 2000)) for count in (5, 10, 30, 100)
            }
            print(f"{shown.__name__} at {true_rate}, coverage and width by the number of clips: {cells}", flush=True)
