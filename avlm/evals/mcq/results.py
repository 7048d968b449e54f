"""The content of mcq_results.json."""

from collections import Counter
from statistics import fmean
from typing import Any

from avlm.errors import list_names
from avlm.evals.intervals import estimate_mean
from avlm.evals.mcq.grading import Grade, Outcome, counted
from avlm.evals.predictions import GROUPINGS, Predictions, split_by

RESULTS = "mcq/mcq_results.json"


def summarise(predictions: Predictions, grades: list[Grade], strict: bool) -> dict[str, Any]:
    kept = counted(grades)
    tables = {
        f"per_{grouping}": {name: _tally(part) for name, part in split_by(grouping, kept).items()}
        for grouping in GROUPINGS
    }
    sizes = Counter(grade.row.groups["class"] for grade in kept)
    macro = estimate_mean(*_hits_and_clips(kept), weights=[1 / sizes[grade.row.groups["class"]] for grade in kept])
    return {
        **_tally(kept),
        "macro_pct_correct": macro.mean,
        "macro_ci95": macro.interval,
        "num_clips": len({grade.row.clip for grade in kept} - {None}),
        "num_truth_unread": len(_without_truth(grades)),
        "rule": "strict" if strict else "careful",
        "predictions": predictions.provenance(),
        **tables,
    }


def truth_caveats(grades: list[Grade], strict: bool) -> list[str]:
    if not (labels := [grade.row.label for grade in _without_truth(grades)]):
        return []
    effect = "are left out" if strict else "count as right only if the answer repeats it"
    return [f"{len(labels):,} rows have a ground_truth that names no option, and {effect}: {list_names(labels)}"]


def _without_truth(grades: list[Grade]) -> list[Grade]:
    return [grade for grade in grades if grade.truth is None and grade.outcome != Outcome.FAILED]


def _tally(grades: list[Grade]) -> dict[str, Any]:
    counts = Counter(grade.outcome for grade in grades)
    accuracy = estimate_mean(*_hits_and_clips(grades))
    chances = [1 / grade.options for grade in grades if grade.options]
    return {
        "total_mcq_questions": len(grades),
        "num_infer_failed": counts[Outcome.FAILED],
        "num_parse_failed": counts[Outcome.UNREAD] + counts[Outcome.CUT_OFF],  # so that the four counts add up
        "num_correct": counts[Outcome.RIGHT],
        "num_incorrect": counts[Outcome.WRONG],
        "pct_correct": accuracy.mean,
        "ci95": accuracy.interval,
        "chance": fmean(chances) if chances else None,
        "num_cut_off": counts[Outcome.CUT_OFF],
    }


def _hits_and_clips(grades: list[Grade]) -> tuple[list[bool], list[str | None]]:
    return [grade.outcome == Outcome.RIGHT for grade in grades], [grade.row.clip for grade in grades]
