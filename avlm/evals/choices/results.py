"""The content of the files in mcq/."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from avlm.errors import list_names
from avlm.evals.choices.extras import row_extras, tally_extras
from avlm.evals.choices.grading import Grade, Standing, as_scores, counted
from avlm.evals.intervals import Estimate
from avlm.evals.paired import estimate_score
from avlm.evals.predictions import Predictions
from avlm.evals.record import COLUMN_GROUPINGS, GROUPINGS, split_by

RESULTS = "mcq/mcq_results.json"
ROWS = "mcq/mcq_rows.jsonl"


def summarise(predictions: Predictions, grades: list[Grade], strict: bool) -> dict[str, Any]:
    columns = [column for column in COLUMN_GROUPINGS if any(column in grade.row.groups for grade in grades)]
    kept = counted(grades)
    listed = kept if strict else grades  # the earlier tool lists no class that has only unscored rows
    tables = {
        f"per_{grouping}": {name: tally_grades(part) for name, part in split_by(grouping, listed).items()}
        for grouping in (*GROUPINGS, *columns)
    }
    macro = macro_accuracy(grades)
    results = {
        **tally_grades(grades),
        "macro_pct_correct": macro.mean,
        "macro_ci95": macro.interval,
        "num_clips": len({grade.row.footage for grade in kept} - {None}),
        "num_truth_unread": len(grades) - len(kept) + len(_told_by_words(grades)),
        "num_unknown_type": len(predictions.of_no_known_kind()),
        "rule": "strict" if strict else "careful",
        "predictions": predictions.provenance(),
        **tally_extras(predictions, grades),
        **tables,
    }
    if not listed:  # the earlier tool's format, whose readers take this for a number
        results["pct_correct"] = results["macro_pct_correct"] = 0.0
    return results


def macro_accuracy(grades: list[Grade]) -> Estimate:
    classes = [grade.row.groups["class"] for grade in counted(grades)]
    sizes = Counter(classes)
    return estimate_score(as_scores(grades), weights=[1 / sizes[name] for name in classes])


def describe_row(grade: Grade) -> dict[str, Any]:
    """A line of mcq_rows.jsonl."""
    row = grade.row
    return {"index": row.index, "id": row.id, "class": row.record.get("class"), **reading(grade)}


def reading(grade: Grade) -> dict[str, Any]:
    """What one rule made of a row."""
    return {
        "truth": grade.truth.letter,
        "choice": grade.choice,
        "outcome": grade.outcome,
        "cause": grade.truth.problem or grade.row.error,
        **row_extras(grade),
    }


def truth_caveats(grades: list[Grade]) -> list[str]:
    labels = defaultdict(list)
    for grade in grades:
        if grade.truth.problem:
            labels[f"are left out, because {grade.truth.problem}"].append(grade.row.label)
    for grade in _told_by_words(grades):
        labels["list no options, and are right only if the answer repeats the ground_truth"].append(grade.row.label)
    return [f"{len(rows):,} multiple-choice rows {effect}: {list_names(rows)}" for effect, rows in labels.items()]


def _told_by_words(grades: list[Grade]) -> list[Grade]:
    return [grade for grade in counted(grades) if not grade.truth.letter and grade.outcome != Standing.FAILED]


def tally_grades(grades: list[Grade]) -> dict[str, Any]:
    counts, kept = Counter(grade.outcome for grade in grades), counted(grades)
    accuracy = estimate_score(as_scores(kept))
    chances = [1 / grade.options for grade in kept if grade.options]
    return {
        "total_mcq_questions": len(kept),
        "num_infer_failed": counts[Standing.FAILED],
        "num_parse_failed": counts[Standing.UNREAD] + counts[Standing.CUT_OFF],  # so that the four counts add up
        "num_correct": counts[Standing.RIGHT],
        "num_incorrect": counts[Standing.WRONG],
        "pct_correct": accuracy.mean,
        "ci95": accuracy.interval,
        "chance": fmean(chances) if chances else None,
        "num_cut_off": counts[Standing.CUT_OFF],
        "num_unscored": counts[Standing.UNSCORED],
    }
