"""The charts' data: a line for each category, and on it a mark for each run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from avlm.evals import figures
from avlm.evals.choices.grading import as_scores
from avlm.evals.comparison import compare, different_rows, finding
from avlm.evals.judge import results as judge_results
from avlm.evals.judge.verdict import HIGHEST, LOWEST
from avlm.evals.record import GROUPINGS
from avlm.evals.report.runs import Run

MAX_LINES = 60
_Tally = Mapping[str, Any]


class Mark(NamedTuple):
    """One run's value on a line of a chart."""

    run: int
    value: float
    interval: Sequence[float] | None
    rows: int
    reference: float | None = None  # chance, or no difference
    finding: str = ""


class Chart(NamedTuple):
    """A chart of named lines on one axis, each with its marks."""

    title: str
    lines: list[tuple[str, list[Mark]]]
    ticks: Sequence[float]  # the first and last are the axis's ends
    spell: Callable[[float], str]

    def place(self, value: float) -> str:
        low, high = self.ticks[0], self.ticks[-1]
        return f"{100 * min(max((value - low) / (high - low), 0), 1):.2f}%"


class Difference(NamedTuple):
    """The first run against another."""

    run: int
    subject: str
    overall: Mark
    chart: Chart
    caveat: str | None


def accuracy_charts(runs: list[Run]) -> list[Chart]:
    def mark(run: int, tally: _Tally) -> Mark:
        return Mark(run, tally["pct_correct"], tally["ci95"], tally["total_mcq_questions"], tally["chance"])

    charts = []
    for grouping in GROUPINGS:
        lines = _lines([run.mcq[f"per_{grouping}"] for run in runs], mark)
        if [name for name, _ in lines] not in ([], ["null"]):
            charts.append(Chart(f"Accuracy by {grouping.replace('_', ' ')}", lines, (0, 0.5, 1), figures.percent))
    return charts


def judge_chart(summaries: list[dict[str, Any]]) -> Chart | None:
    def mark(run: int, tally: _Tally) -> Mark:
        mean = tally["mean_score_with_unanswered"]
        rows = 0 if mean is None else tally["num_success"] + tally["num_unanswered"]
        return Mark(run, mean, tally["ci95_with_unanswered"], rows)

    lines = _lines([summary["per_class"] for summary in summaries], mark)
    return Chart("Judge's score by class", lines, (LOWEST, 4, 7, HIGHEST), figures.score) if lines else None


def differences(runs: list[Run]) -> list[Difference]:
    first, found = runs[0], []
    for number, other in enumerate(runs[1:], start=1):
        comparisons: list[tuple[str, str, dict[str, Any], Callable[[float], str]]] = []
        provenances = [run.predictions.provenance() for run in (first, other)]
        if first.grades or other.grades:
            accuracy = compare(as_scores(first.grades), as_scores(other.grades))
            comparisons.append(("accuracy", figures.scope(*provenances), accuracy, figures.points))
        judged = [judge_results.scores_with_unanswered(run.verdicts.judged) for run in (first, other)]
        if all(judged) and first.verdicts.judge == other.verdicts.judge:
            whole = figures.scope(*provenances, is_limited=first.verdicts.is_limited or other.verdicts.is_limited)
            scores = compare(judged[0], judged[1], HIGHEST - LOWEST)
            comparisons.append(("judge's score", whole, scores, "{:+z.2f}".format))
        for subject, whole, comparison, spell in comparisons:
            chart = _difference_chart(f"{first.name} minus {other.name}: {subject}", whole, comparison, spell)
            caveat = different_rows(comparison, first.name, other.name)
            found.append(Difference(number, subject, _difference_mark(0, comparison), chart, caveat))
    return found


def _difference_chart(title: str, whole: str, comparison: _Tally, spell: Callable[[float], str]) -> Chart:
    lines = [(whole, [_difference_mark(0, comparison)]), *_lines([comparison["per_class"]], _difference_mark)]
    widest = max(abs(end or 0) for _, marks in lines for mark in marks for end in mark.interval or [mark.value])
    reach = next(step for step in (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1, 2, 3, 5, HIGHEST) if step >= widest)
    return Chart(title, lines, (-reach, 0, reach), spell)


def _difference_mark(run: int, part: _Tally) -> Mark:
    return Mark(run, part["difference"], part["ci95"], part["num_paired"], 0, finding(part))


def _lines(tables: Sequence[Mapping[str, _Tally]], mark: Callable[[int, _Tally], Mark]) -> list[tuple[str, list[Mark]]]:
    lines: dict[str, list[Mark]] = {}
    for run, table in enumerate(tables):
        for name, tally in table.items():
            if (made := mark(run, tally)).rows:
                lines.setdefault(name, []).append(made)
    largest = sorted(lines, key=lambda name: -lines[name][0].rows)[:MAX_LINES]
    shown = [(name, lines[name]) for name in sorted(largest)]
    if len(lines) > MAX_LINES:
        shown.append((f"{len(lines) - MAX_LINES:,} smaller ones aren't shown", []))
    return shown
