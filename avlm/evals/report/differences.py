"""The first of some loose runs against each of the others."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from avlm.evals import figures
from avlm.evals.comparison.measures import JUDGE, MEASURES, Figure, Measure
from avlm.evals.comparison.runs import Run
from avlm.evals.paired import Scored, compare, different_rows
from avlm.evals.report.charts import Chart, difference_axis, largest_lines


class Differences(NamedTuple):
    """The first run minus each other, on one measure."""

    measure: Measure
    overall: dict[Run, Figure]
    chart: Chart
    caveats: list[str]


def find_differences(runs: list[Run]) -> Iterator[Differences]:
    first, *rest = runs
    for measure in MEASURES:
        others = [run for run in rest if measure in run.figures and (measure != JUDGE or run.judge == first.judge)]
        if measure not in first.figures or not others:
            continue
        ours = _scores(first, measure)
        results = {run: compare(ours, _scores(run, measure), measure.widest) for run in others}
        notes = (different_rows(result, first.name, run.name) for run, result in results.items())
        caveats = [f"{measure.name}: {note}" for note in notes if note]
        overall = {run: _figure(result) for run, result in results.items() if result["num_paired"]}
        tables = {run: {name: _figure(part) for name, part in results[run]["per_class"].items()} for run in overall}
        classes, left_out = largest_lines(tables)
        is_limited = measure == JUDGE and any(run.is_judged_in_part for run in (first, *overall))
        lines = [
            (figures.scope(*(run.provenance for run in (first, *overall)), is_limited=is_limited), overall),
            *classes,
        ]
        axis = difference_axis((figure for _, marks in lines for figure in marks.values()), measure.spell_difference)
        title = f"{first.name} minus {rest[0].name if len(rest) == 1 else 'each other run'}: {measure.name}"
        chart = Chart(title, {run: run.name for run in overall}, lines, left_out, axis, is_difference=True)
        yield Differences(measure, overall, chart, caveats)


def _scores(run: Run, measure: Measure) -> list[Scored]:
    values = zip(run.questions, run.values(measure), strict=True)
    return [Scored(question, value) for question, value in values if value is not None]


def _figure(part: Mapping[str, Any]) -> Figure:
    return Figure(part["difference"], part["ci95"], part["num_paired"])
