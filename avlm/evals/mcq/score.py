"""Scores a folder: prints the tables and writes mcq_results.json."""

from pathlib import Path
from typing import Any

from avlm.console import say, warn
from avlm.errors import RefusedError, RunError
from avlm.evals.comparison import compare, different_rows, finding
from avlm.evals.figures import percent, points, span
from avlm.evals.mcq.grading import Grade, as_scores, grade_all
from avlm.evals.mcq.results import RESULTS, summarise, truth_caveats
from avlm.evals.outputs import write_json
from avlm.evals.predictions import GROUPINGS, OPEN_ENDED, Predictions
from avlm.evals.tables import print_table

_ACCURACY_HEADINGS = ("rows", "accuracy", "95% interval", "chance", "wrong", "unread", "cut off", "failed")
_DIFFERENCE_HEADINGS = ("rows", "this run", "baseline", "points", "95% interval", "")


def score_folder(folder: Path, strict: bool = False, baseline: Path | None = None) -> None:
    predictions = Predictions.read(folder)
    grades = grade_all(predictions, strict)
    results = summarise(predictions, grades, strict)
    caveats: list[str | None] = [*predictions.caveats(), *truth_caveats(grades, strict)]
    if baseline:
        other = Predictions.read(baseline)
        results["baseline"] = _against(other, grades, strict)
        caveats += [f"in the baseline, {caveat}" for caveat in other.caveats()]
        caveats.append(different_rows(results["baseline"], folder, baseline))

    if results["total_mcq_questions"]:
        _print_accuracy(results)
    if baseline:
        _print_difference(results["baseline"])
    for caveat in filter(None, caveats):
        warn(caveat)
    say(f"scores by the {results['rule']} rule: {write_json(predictions, RESULTS, results)}")
    if open_ended := len(predictions.of_kind(OPEN_ENDED)):
        say(f"{open_ended:,} rows are open-ended; `avlm judge` scores those")
    if not results["total_mcq_questions"] and (strict or not open_ended):
        raise RunError(f"{predictions.path} has no multiple-choice row to score")


def _against(baseline: Predictions, grades: list[Grade], strict: bool) -> dict[str, Any]:
    comparison = compare(as_scores(grades), as_scores(grade_all(baseline, strict)))
    if not comparison["num_paired"]:
        raise RefusedError(
            f"the runs are on different rows: no multiple-choice row of {baseline.path} has the id, clip, question "
            "and ground truth of one here"
        )
    return {"folder": str(baseline.folder.absolute()), "predictions": baseline.provenance(), **comparison}


def _print_accuracy(results: dict[str, Any]) -> None:
    macro = ["macro (classes alike)", "", percent(results["macro_pct_correct"]), span(results["macro_ci95"], percent)]
    sections = [[_accuracy_line("all (partial)" if results["predictions"]["partial"] else "all", results), macro]]
    for grouping in GROUPINGS:
        if list(table := results[f"per_{grouping}"]) != ["null"]:
            sections.append([[grouping], *(_accuracy_line(f"  {name}", tally) for name, tally in table.items())])
    print_table(["multiple choice", *_ACCURACY_HEADINGS], sections)


def _accuracy_line(name: str, tally: dict[str, Any]) -> list[str]:
    unread = tally["num_parse_failed"] - tally["num_cut_off"]
    misses = (tally["num_incorrect"], unread, tally["num_cut_off"], tally["num_infer_failed"])
    shares = (percent(tally["pct_correct"]), span(tally["ci95"], percent), percent(tally["chance"]))
    return [name, f"{tally['total_mcq_questions']:,}", *shares, *(f"{count:,}" for count in misses)]


def _print_difference(comparison: dict[str, Any]) -> None:
    def line(name: str, part: dict[str, Any]) -> list[str]:
        means = (percent(part["mean"]), percent(part["baseline_mean"]), points(part["difference"]))
        return [name, f"{part['num_paired']:,}", *means, span(part["ci95"], points), finding(part)]

    classes = [line(f"  {name}", part) for name, part in comparison["per_class"].items()]
    print_table(["against the baseline", *_DIFFERENCE_HEADINGS], [[line("all", comparison)], [["class"], *classes]])
