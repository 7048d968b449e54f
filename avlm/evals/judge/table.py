"""Prints the judge's scores."""

from typing import Any

from avlm.console import warn
from avlm.evals import figures
from avlm.evals.predictions import Predictions
from avlm.runs.records import OPEN_ENDED

_HEADINGS = ("open-ended", "rows", "mean", "95% interval", "unanswered (as 1)", "mean of the rest", "not judged")


def print_scores(results: dict[str, Any], predictions: Predictions | None) -> None:
    """`results` is the content of llm_judge_results.json."""
    if total := results["total_judged"]:
        whole = "all"
        if predictions:
            whole = figures.scope(predictions.provenance(), is_limited=total < len(predictions.of_kind(OPEN_ENDED)))
        sections = [[_line(whole, results)]]
        if classes := [_line(f"  {name}", tally) for name, tally in results["per_class"].items()]:
            sections.append([["class"], *classes])
        figures.print_table(_HEADINGS, sections)
    for caveat in results["warnings"]:
        warn(caveat)


def _line(name: str, tally: dict[str, Any]) -> list[str]:
    unanswered = tally["num_unanswered"]  # None in the earlier tool's statistics
    return [
        name,
        f"{tally['total_judged']:,}",
        figures.score(tally["mean_score_with_unanswered"]),
        figures.span(tally["ci95_with_unanswered"], figures.score),
        figures.ABSENT if unanswered is None else f"{unanswered:,}",
        figures.score(tally["mean_score"] if tally["num_success"] else None),
        f"{tally['num_failed'] - (unanswered or 0):,}",
    ]
