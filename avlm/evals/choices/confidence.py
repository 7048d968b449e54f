"""Scores from the options' probabilities: accuracy by the likeliest letter, and calibration."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from math import fsum
from statistics import fmean, median
from typing import Any, NamedTuple

from avlm.errors import list_names
from avlm.evals.choices.grading import Grade, counted
from avlm.evals.paired import Scored, estimate_score
from avlm.evals.record import Prediction
from avlm.evals.samples import samples_of

BINS = 10
_EDGES = [step / BINS for step in range(BINS + 1)]
_LOW_MASS = 0.5
_MOST_WITH_LOW_MASS = 0.1  # the share of rows above which it gets a warning
_DIGITS = 12  # or a mean's rounding would part equal probabilities


class Belief(NamedTuple):
    """A row's probabilities."""

    likeliest: str
    probability: float
    options: tuple[tuple[str, float], ...]
    mass: float


def has_probabilities(row: Prediction) -> bool:
    """Whether they were asked for. They may still be null."""
    return any("choice_probs" in sample for sample in samples_of(row.record))


def belief_of(row: Prediction) -> Belief | None:
    """The mean over the samples that have probabilities. Of letters that tie, the earliest is the likeliest."""
    samples = [sample for sample in samples_of(row.record) if sample.get("choice_probs")]
    if row.error or not samples:
        return None
    tables = [sample["choice_probs"] for sample in samples]
    options = tuple(
        (letter, round(fmean([table.get(letter, 0) for table in tables]), _DIGITS))
        for letter in sorted(set().union(*tables))
    )
    likeliest, probability = max(options, key=lambda option: option[1])
    return Belief(likeliest, probability, options, fmean([sample["choice_mass"] for sample in samples]))


def tally_confidence(grades: list[Grade]) -> dict[str, Any] | None:
    """A row without probabilities counts as wrong. It has no place in the calibration, and is counted apart."""
    kept = counted(grades)
    if not any(has_probabilities(grade.row) for grade in kept):
        return None
    scored, known = [], []
    for grade in kept:
        if belief := belief_of(grade.row):
            known.append((belief, grade.truth.letter))
        scored.append(Scored(grade.row, belief is not None and belief.likeliest == grade.truth.letter))
    accuracy, bins = estimate_score(scored), _bins(known)
    gaps = fsum(part["rows"] * abs(part["pct_correct"] - part["mean_probability"]) for part in bins)
    return {
        "pct_correct": accuracy.mean,
        "ci95": accuracy.interval,
        "num_with_probs": len(known),
        "num_without_probs": len(kept) - len(known),
        "calibration_error": gaps / len(known) if known else None,
        "brier": fmean(_brier(belief, truth) for belief, truth in known) if known else None,
        "median_choice_mass": median(belief.mass for belief, _ in known) if known else None,
        "num_low_mass": sum(belief.mass < _LOW_MASS for belief, _ in known),
        "bins": bins,
    }


def _bins(known: list[tuple[Belief, str | None]]) -> list[dict[str, Any]]:
    """Those that hold a row. A bin includes its lower edge, and the last includes 1."""
    parts = defaultdict(list)
    for belief, truth in known:
        parts[min(bisect_right(_EDGES, belief.probability), BINS)].append((belief, truth))
    return [
        {
            "low": _EDGES[edge - 1],
            "high": _EDGES[edge],
            "rows": len(part),
            "mean_probability": fmean(belief.probability for belief, _ in part),
            "pct_correct": fmean(belief.likeliest == truth for belief, truth in part),
        }
        for edge, part in sorted(parts.items())
    ]


def _brier(belief: Belief, truth: str | None) -> float:
    on_truth = next((probability for letter, probability in belief.options if letter == truth), 0)
    return (1 - on_truth) ** 2 + fsum(probability**2 for letter, probability in belief.options if letter != truth)


def confidence_caveats(grades: list[Grade], tally: dict[str, Any] | None) -> Iterator[str]:
    if not tally:
        return
    if tally["num_without_probs"]:
        labels = [grade.row.label for grade in counted(grades) if not belief_of(grade.row)]
        yield (
            f"{len(labels):,} multiple-choice rows have no choice_probs, as they failed, list no options or never left "
            f"their thought. They count as wrong by the likeliest letter, and are not in the calibration: "
            f"{list_names(labels)}"
        )
    if tally["num_low_mass"] > _MOST_WITH_LOW_MASS * tally["num_with_probs"]:
        yield (
            f"choice_mass is under {_LOW_MASS} in {tally['num_low_mass']:,} of {tally['num_with_probs']:,} rows: there "
            "the model would rather begin with something other than a letter, so choice_probs say little. Ask for "
            "the letter alone"
        )
