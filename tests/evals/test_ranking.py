"""Seeded simulations of picking the best of many runs, in which the truly best is known."""

import numpy as np
import pytest

from avlm.evals.comparison import ranking
from avlm.evals.intervals import TAIL
from avlm.evals.paired import finding
from tests.evals.test_intervals import draw_clips, names

TRIALS = 120
LEAST_COVERAGE = 0.95 - 3 * np.sqrt(0.95 * 0.05 / TRIALS)  # three standard errors of the simulation
# The share of each clip's chances that each run keeps. The first is the truly best, or among them.
EQUAL = [1.0] * 20
NEAR_EQUAL = np.linspace(1, 0.98, 20).tolist()


def simulate(skills, clips, trials=TRIALS):
    """By trial and run, whether the run was called worse. Given a clip's difficulty, runs err independently."""
    random, is_worse = np.random.default_rng(1984), []
    for _ in range(trials):
        owners, chances = draw_clips(random, clips, 0.7)
        earned = random.random((len(skills), len(owners))) < np.outer(skills, chances)
        gaps = ranking.differences_from_best(earned.astype(int), names(owners), widest=1)
        is_worse.append([bool(gap) and finding(gap.interval) == "worse" for gap in gaps])
    return np.array(is_worse)


def test_of_twenty_equal_runs_none_is_called_worse_95_times_in_100():
    assert np.mean(~simulate(EQUAL, 60).any(axis=1)) >= LEAST_COVERAGE


def test_without_the_allowance_for_picking_the_best_some_would_be(monkeypatch):
    monkeypatch.setattr(ranking, "tail_among", lambda runs: TAIL)
    assert np.mean(~simulate(EQUAL, 60).any(axis=1)) < LEAST_COVERAGE


def test_the_truly_best_is_kept_among_near_equals_and_a_clearly_worse_run_is_not():
    """That one is 14 points behind, which is 7 standard errors of a difference on these 1,000 rows."""
    is_worse = simulate([*NEAR_EQUAL, 0.8], 60)
    assert np.mean(~is_worse[:, 0]) >= LEAST_COVERAGE
    assert np.mean(is_worse[:, -1]) >= LEAST_COVERAGE


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0]])
def test_differences_are_from_the_first_of_the_highest(order):
    earned = np.array([[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1]])[order]
    gaps = ranking.differences_from_best(earned, list("abcd"), widest=1)
    assert [gap and gap.value for gap in gaps] == [None, -0.25, 0]


if __name__ == "__main__":
    for count in (30, 100, 300):
        equal = simulate(EQUAL, count, 1000)
        behind = simulate([*NEAR_EQUAL[:18], 1 - 5 / 70, 1 - 10 / 70], count, 1000).mean(axis=0)
        print(
            f"{count} clips: no equal run is called worse in {np.mean(~equal.any(axis=1)):.1%}; "
            f"the truly best is kept in {1 - behind[0]:.1%}; "
            f"runs 5 and 10 points behind are called worse in {behind[-2]:.1%} and {behind[-1]:.1%}",
            flush=True,
        )
    ranking.tail_among = lambda runs: TAIL
    for count in (30, 100, 300):
        share = np.mean(~simulate(EQUAL, count, 1000).any(axis=1))
        print(f"{count} clips, without the allowance: no equal run is called worse in {share:.1%}", flush=True)
