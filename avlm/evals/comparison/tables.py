"""A comparison in the terminal. With names like epoch_2_step_1000, a ranking fits in 80 columns."""

from avlm.console import warn
from avlm.evals.comparison.extras import extras_table
from avlm.evals.comparison.gather import Comparison
from avlm.evals.comparison.measures import ACCURACY, Figure, Measure
from avlm.evals.comparison.ranking import NOT_RANKED, Place, Ranking
from avlm.evals.comparison.sets import EvalSet
from avlm.evals.figures import in_order, list_counts, list_runs, print_line, print_table, span
from avlm.evals.paired import WITHIN_NOISE


def print_comparison(comparison: Comparison) -> None:
    """The conclusions come last, where they stay on the screen."""
    for ranking in comparison.rankings:
        _print_ranking(ranking)
        for field in comparison.fields:
            _print_split(ranking, field)
    for eval_set in comparison.sets:
        _print_extras(eval_set)
    for caveat in comparison.caveats():
        warn(caveat)
    for ranking in comparison.rankings:
        _print_conclusion(ranking)
    if comparison.absent:
        print_line(f"without scores: {list_runs(list(comparison.absent), 10)}")


def _print_ranking(ranking: Ranking) -> None:
    measure, label = ranking.measure, ranking.eval_set.label

    def line(place: Place) -> list[str]:
        gap, spell = place.difference, measure.spell_difference
        difference = [spell(gap.value), span(gap.interval, spell)] if gap else ["", ""]
        return [label(place.run), *_figure(place.figure, measure), *difference, place.standing]

    by_judge = f", judged by {ranking.judge}" if ranking.judge else ""
    print_line(f"{ranking.title} on {ranking.rows:,} rows{by_judge}")
    print_table(["", "score", "95% interval", "vs best", "joint interval", ""], [list(map(line, ranking.places))])
    if unanswered := list_counts({label(place.run): place.run.unanswered(measure) for place in ranking.places}):
        print_line(f"no answer, which {'counts as wrong' if measure == ACCURACY else 'scores 1'}: {unanswered}")
    print_line()


def _print_split(ranking: Ranking, field: str) -> None:
    measure, label = ranking.measure, ranking.eval_set.label
    tables = {place.run: place.run.splits[measure, field] for place in ranking.places}
    sections = []
    for name in in_order({name for table in tables.values() for name in table}):
        found = [(run, table[name]) for run, table in tables.items() if name in table]
        lines = [
            [f"  {label(run)}", *_figure(figure, measure), f"{figure.rows:,}", "partial" if run.is_partial else ""]
            for run, figure in found
        ]
        sections.append([[name], *lines])
    print_line(f"{ranking.title} by {field}")
    print_table(["", "score", "95% interval", "rows", ""], sections)
    print_line()


def _print_extras(eval_set: EvalSet) -> None:
    headings, cells = extras_table(eval_set.runs)
    if headings:
        lines = [[eval_set.label(run), *own, "partial" if run.is_partial else ""] for run, own in cells.items()]
        print_line(f"{eval_set.name}: further scores, which are not ranked")
        print_table(["", *headings, ""], [lines])
        print_line()


def _figure(figure: Figure, measure: Measure) -> list[str]:
    return [measure.spell(figure.value), span(figure.interval, measure.spell)]


def _print_conclusion(ranking: Ranking) -> None:
    by_judge = f" ({ranking.judge})" if ranking.judge else ""
    subject = f"best {ranking.measure.name} on {ranking.eval_set.name}{by_judge}"
    if best := ranking.best:
        print_line(f"{subject}: {ranking.eval_set.label(best.run)} at {ranking.measure.spell(best.figure.value)}")
        close = ranking.labels(ranking.standing_at(WITHIN_NOISE))
        print_line(f"  within noise of it: {list_runs(close, 10)}" if close else f"  {ranking.lead}")
    else:
        print_line(f"no {subject}: fewer than two runs can be ranked")
    if left_out := ranking.labels(ranking.standing_at(NOT_RANKED)):
        print_line(f"  not ranked, as only some rows have a score: {list_runs(left_out, 10)}")
