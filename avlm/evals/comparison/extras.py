"""The runs' scores of samples, probabilities and thoughts, side by side."""

from collections.abc import Sequence
from typing import Any

from avlm.evals.choices.extras import LIKELIEST, MEAN, VOTE, other_accuracies
from avlm.evals.comparison.measures import ACCURACY, Figure
from avlm.evals.comparison.runs import Run
from avlm.evals.figures import ABSENT, percent, share, span

ACCURACY_COLUMNS = {MEAN: "mean_accuracy", VOTE: "vote_accuracy", LIKELIEST: "likeliest_accuracy"}
# The other columns of scores.csv, and where mcq_results.json has them.
_NUMBERS = {
    "calibration_error": ("confidence", "calibration_error"),
    "brier": ("confidence", "brier"),
    "median_choice_mass": ("confidence", "median_choice_mass"),
    "without_probs": ("confidence", "num_without_probs"),
    "thoughts": ("thinking", "num_thoughts"),
    "thoughts_shut": ("thinking", "num_shut"),
    "mean_thinking_tokens": ("thinking", "mean_tokens"),
    "max_thinking_tokens": ("thinking", "max_tokens"),
}


def accuracies_of(run: Run, among: Sequence[Run]) -> dict[str, Figure]:
    """Beside runs with more, a run's one sample is its own mean and vote, so that a sweep over `samples` has no gap."""
    if not (first := run.figures.get(ACCURACY)):
        return {}
    found = dict.fromkeys((MEAN, VOTE), first) if any("samples" in other.extras for other in among) else {}
    for name, (mean, interval) in other_accuracies(run.extras):
        assert mean is not None
        found[name] = Figure(mean, interval, first.rows)
    return found


def numbers_of(run: Run) -> dict[str, Any]:
    return {column: run.extras[part][key] for column, (part, key) in _NUMBERS.items() if part in run.extras}


def extras_table(runs: Sequence[Run]) -> tuple[list[str], dict[Run, list[str]]]:
    """Headings and each run's cells, for the terminal and the page. Without headings there is nothing to show."""
    cells = {run: _cells(run, runs) for run in runs}
    headings = list(dict.fromkeys(name for own in sorted(cells.values(), key=len, reverse=True) for name in own))
    return headings, {run: [own.get(name, ABSENT) for name in headings] for run, own in cells.items()}


def _cells(run: Run, among: Sequence[Run]) -> dict[str, str]:
    cells = {
        name: f"{percent(figure.value)} ({span(figure.interval, percent)})"
        if figure.interval
        else percent(figure.value)
        for name, figure in accuracies_of(run, among).items()
    }
    if confidence := run.extras.get("confidence"):
        cells |= {"calibration error": share(confidence["calibration_error"]), "Brier": share(confidence["brier"])}
    if thinking := run.extras.get("thinking"):
        cells["tokens a thought"] = f"{thinking['mean_tokens']:,.0f}"
        cells["shut"] = f"{thinking['num_shut']:,} of {thinking['num_thoughts']:,}"
    return cells
