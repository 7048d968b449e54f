"""Seeded simulations in which the true value is known."""

import numpy as np
import pytest

from avlm.evals.intervals import estimate_mean

TRIALS = 300  # a standard error of 1.3 points


def draw_clips(random, count, accuracy):
    """Clips of 4 to 30 rows that differ in difficulty, so that a clip's rows correlate by 0.25."""
    clips = np.repeat(np.arange(count), random.integers(4, 31, count))
    return clips, random.beta(3 * accuracy, 3 * (1 - accuracy), count)[clips]


def accuracy_trial(random, count, accuracy):
    clips, chances = draw_clips(random, count, accuracy)
    return estimate_mean(random.random(len(clips)) < chances, [str(clip) for clip in clips]), accuracy


def rows_alone_trial(random, count, accuracy):
    clips, chances = draw_clips(random, count, accuracy)
    return estimate_mean(random.random(len(clips)) < chances, [None] * len(clips)), accuracy


def macro_trial(random, count, accuracy):
    """A fifth of the rows are of a class that is half as easy."""
    clips, chances = draw_clips(random, count, accuracy)
    is_rare = random.random(len(clips)) < 0.2
    hits = random.random(len(clips)) < chances / (1 + is_rare)
    weights = 1 / np.where(is_rare, is_rare.sum(), (~is_rare).sum())
    return estimate_mean(hits, [str(clip) for clip in clips], weights=weights), 0.75 * accuracy


def difference_trial(random, count, accuracy):
    """The second run keeps a share of each clip's chances: 90% on average."""
    clips, chances = draw_clips(random, count, accuracy)
    first, second = (random.random(len(clips)) < share * chances for share in (1, random.beta(1.8, 0.2, count)[clips]))
    return estimate_mean(1.0 * first - second, [str(clip) for clip in clips], (-1, 1)), 0.1 * accuracy


def coverage(trial, count, accuracy, trials=TRIALS):
    random = np.random.default_rng(7)
    results = [trial(random, count, accuracy) for _ in range(trials)]
    return np.mean([estimate.interval[0] <= truth <= estimate.interval[1] for estimate, truth in results])


@pytest.mark.parametrize(
    ("trial", "clips", "accuracy"),
    [(accuracy_trial, 10, 0.7), (accuracy_trial, 50, 0.9), (macro_trial, 20, 0.7), (difference_trial, 30, 0.7)],
)
def test_intervals_hold_the_truth_about_95_times_in_100(trial, clips, accuracy):
    assert 0.91 <= coverage(trial, clips, accuracy) <= 0.99


def test_resampling_rows_would_not():
    assert coverage(rows_alone_trial, 50, 0.7, trials=100) < 0.8


def test_a_few_rows_that_are_all_right_prove_little_and_one_clip_nothing():
    mean, (low, high) = estimate_mean([1] * 12, list("abcdefghijkl"))
    assert (mean, high) == (1, 1)
    assert 0.6 < low < 0.8  # the exact binomial bound is 0.735
    assert estimate_mean([1, 0], ["a", "a"]) == (0.5, None)


if __name__ == "__main__":
    for simulation in (accuracy_trial, macro_trial, difference_trial, rows_alone_trial):
        for true_accuracy in (0.7, 0.95):
            shares = {count: f"{coverage(simulation, count, true_accuracy, 1000):.1%}" for count in (10, 30, 100)}
            print(f"{simulation.__name__} at accuracy {true_accuracy}, by the number of clips: {shares}")
