"""Scores a folder: writes the files in mcq/ and prints the tables."""

from functools import partial
from pathlib import Path
from typing import Any

from avlm.console import say, warn
from avlm.errors import RefusedError, RunError
from avlm.evals.cells import for_each_cell, for_each_run
from avlm.evals.choices.confidence import confidence_caveats
from avlm.evals.choices.extras import other_accuracies, print_extras
from avlm.evals.choices.grading import Grade, Grader, as_scores, counted
from avlm.evals.choices.results import RESULTS, ROWS, describe_row, reading, summarise, truth_caveats
from avlm.evals.figures import percent, points, print_line, print_table, scope, span
from avlm.evals.outputs import write_json, write_json_lines
from avlm.evals.paired import compare, different_rows, finding
from avlm.evals.predictions import Predictions, caveats_of
from avlm.evals.record import COLUMN_GROUPINGS, GROUPINGS, NO_GROUP
from avlm.runs.records import OPEN_ENDED
from avlm.runs.sweep import SweepInfo

_ACCURACY_HEADINGS = ("rows", "accuracy", "95% interval", "chance", "wrong", "unread", "cut off", "failed")
_DIFFERENCE_HEADINGS = ("rows", "this run", "baseline", "points", "95% interval", "")


def score_folder(folder: Path, strict: bool = False, baseline: Path | None = None) -> None:
    """Scores a run, or each cell of a sweep."""
    grader = Grader(strict)
    if not (sweep := SweepInfo.find(folder)):
        _score_run(folder, grader, baseline)
    elif baseline:
        raise RefusedError(f"--baseline is for one run; for a sweep, use `avlm compare {folder} {baseline}`")
    else:
        for_each_cell(folder, sweep, lambda cell: _score_run(cell, grader))
        say(f"to see which is best: avlm compare {folder}")


def score_by_both_rules(folder: Path, needs_choices: bool = True) -> None:
    """For the earlier tool's programs, which recount the old keys by the strict rule. Ours go under `careful`."""
    graders = Grader(strict=True), Grader(strict=False)
    for_each_run(folder, partial(_score_run_twice, graders=graders, needs_choices=needs_choices))


def _score_run_twice(folder: Path, graders: tuple[Grader, Grader], needs_choices: bool) -> None:
    predictions = Predictions.read(folder)
    grades, careful_grades = (grader.grade_all(predictions) for grader in graders)
    careful = _results(predictions, careful_grades, strict=False)
    results = _results(predictions, grades, strict=True) | {"careful": careful}
    pairs = zip(grades, careful_grades, strict=True)
    _publish(predictions, results, [describe_row(grade) | {"careful": reading(other)} for grade, other in pairs])
    if results["total_mcq_questions"] or (not needs_choices and not grades and predictions.of_kind(OPEN_ENDED)):
        return
    reason = ": no ground_truth begins like `(B) `" if grades else ""
    if readable := careful["total_mcq_questions"]:
        reason += f". The careful rule scores {readable:,} of them: see the key `careful`, or run `avlm score`"
    raise RunError(f"{predictions.path} has no multiple-choice row to score by the strict rule{reason}")


def _score_run(folder: Path, grader: Grader, baseline: Path | None = None) -> None:
    predictions, strict = Predictions.read(folder), grader.strict
    grades = grader.grade_all(predictions)
    results = _results(predictions, grades, strict)
    if baseline:
        other = Predictions.read(baseline)
        results["baseline"] = _against(other, grades, grader)
        results["warnings"] += [f"in the baseline, {caveat}" for caveat in caveats_of(other)]
        if difference := different_rows(results["baseline"], folder, baseline):
            results["warnings"].append(difference)

    _publish(predictions, results, [describe_row(grade) for grade in grades])
    if not results["total_mcq_questions"] and (strict or grades or not predictions.of_kind(OPEN_ENDED)):
        reason = ": none has a ground_truth that names one option" if grades else ""
        raise RunError(f"{predictions.path} has no multiple-choice row to score{reason}")


def _results(predictions: Predictions, grades: list[Grade], strict: bool) -> dict[str, Any]:
    results = summarise(predictions, grades, strict)
    on_confidence = confidence_caveats(grades, results.get("confidence"))
    return results | {"warnings": [*caveats_of(predictions), *truth_caveats(grades), *on_confidence]}


def _publish(predictions: Predictions, results: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    try:
        rows_path = write_json_lines(predictions, ROWS, rows)
        path = write_json(predictions, RESULTS, results)
    finally:  # whoever may only read the folder still gets the figures
        _print(results)
    say(f"scores by the {results['rule']} rule: {path}\nthe letter read for each row: {rows_path}")
    if open_ended := len(predictions.of_kind(OPEN_ENDED)):
        say(f"{open_ended:,} rows are open-ended; `avlm judge` scores those")


def _against(baseline: Predictions, grades: list[Grade], grader: Grader) -> dict[str, Any]:
    if not counted(grades):
        raise RefusedError("there is no accuracy to compare: no multiple-choice row has a usable ground_truth")
    comparison = compare(as_scores(grades), as_scores(grader.grade_all(baseline)))
    if not comparison["num_paired"]:
        raise RefusedError(
            f"the runs are on different rows: no multiple-choice row of {baseline.path} has the id, clip, question "
            "and ground truth of one here"
        )
    return {"folder": str(baseline.folder.absolute()), "predictions": baseline.provenance(), **comparison}


def _print(results: dict[str, Any]) -> None:
    if results["per_class"]:
        _print_accuracy(results)
    if (careful := results.get("careful")) and careful["total_mcq_questions"]:
        print_line(
            f"by the careful rule, as `avlm score` reads: {percent(careful['pct_correct'])} of "
            f"{careful['total_mcq_questions']:,} rows (95% interval: {span(careful['ci95'], percent)})"
        )
    print_extras(results)
    if comparison := results.get("baseline"):
        _print_difference(comparison, scope(results["predictions"], comparison["predictions"]))
    for caveat in results["warnings"]:
        warn(caveat)


def _print_accuracy(results: dict[str, Any]) -> None:
    def line(name: str, tally: dict[str, Any]) -> list[str]:
        unread = tally["num_parse_failed"] - tally["num_cut_off"]
        shares = (percent(tally["pct_correct"]), span(tally["ci95"], percent), percent(tally["chance"]))
        counts = [tally["num_incorrect"], unread, tally["num_cut_off"], tally["num_infer_failed"]]
        if has_unscored:
            counts.append(tally["num_unscored"])
        return [name, f"{tally['total_mcq_questions']:,}", *shares, *(f"{count:,}" for count in counts)]

    headings = ["multiple choice", *_ACCURACY_HEADINGS]
    if has_unscored := any(tally["num_unscored"] for tally in results["per_class"].values()):
        headings.append("unscored")
    macro = ["macro (classes alike)", "", percent(results["macro_pct_correct"]), span(results["macro_ci95"], percent)]
    others = [[name, "", percent(mean), span(ci95, percent)] for name, (mean, ci95) in other_accuracies(results)]
    sections = [[line(scope(results["predictions"]), results), macro, *others]]
    for grouping in (*GROUPINGS, *COLUMN_GROUPINGS):
        if (table := results.get(f"per_{grouping}", {})).keys() - {NO_GROUP}:
            sections.append([[grouping], *(line(f"  {name}", tally) for name, tally in table.items())])
    print_table(headings, sections)


def _print_difference(comparison: dict[str, Any], whole: str) -> None:
    def line(name: str, part: dict[str, Any]) -> list[str]:
        means = (percent(part["mean"]), percent(part["baseline_mean"]), points(part["difference"]))
        return [name, f"{part['num_paired']:,}", *means, span(part["ci95"], points), finding(part["ci95"])]

    classes = [line(f"  {name}", part) for name, part in comparison["per_class"].items()]
    print_table(["against the baseline", *_DIFFERENCE_HEADINGS], [[line(whole, comparison)], [["class"], *classes]])
