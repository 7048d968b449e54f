"""A comparison in the terminal."""

from avlm.evals.comparison.gather import Comparison
from avlm.evals.comparison.measures import ACCURACY, Figure, Measure
from avlm.evals.comparison.ranking import Place, Ranking
from avlm.evals.figures import in_order, list_runs, print_line, print_table, span
from avlm.evals.paired import WITHIN_NOISE


def print_comparison(comparison: Comparison) -> None:
    for ranking in comparison.rankings:
        _print_ranking(ranking)
        for field in comparison.fields:
            _print_split(ranking, field)
    if comparison.absent:
        print_line("\nwithout scores:" + "".join(f"\n  {name}: {why}" for name, why in comparison.absent.items()))
    print_line("".join(f"\n{_conclusion(ranking)}" for ranking in comparison.rankings))


def _print_ranking(ranking: Ranking) -> None:
    measure = ranking.measure

    def line(place: Place) -> list[str]:
        run, gap, spell = place.run, place.difference, measure.spell_difference
        missing = run.choices["num_parse_failed"] + run.choices["num_infer_failed"]
        unanswered = missing if measure == ACCURACY else run.verdicts["num_unanswered"]
        difference = [spell(gap.value), span(gap.interval, spell)] if gap else ["", ""]
        return [run.name, *_figure(place.figure, measure), f"{unanswered:,}", *difference, place.standing]

    print_line(f"\njudged by {ranking.judge}" if ranking.judge else "")
    headings = [ranking.eval_set.name, *_headings(measure), "no answer", "vs best", "joint interval", ""]
    print_table(headings, [list(map(line, ranking.places))])


def _print_split(ranking: Ranking, field: str) -> None:
    tables = {place.run: place.run.splits[ranking.measure, field] for place in ranking.places}
    sections = []
    for name in in_order({name for table in tables.values() for name in table}):
        found = [(run, table[name]) for run, table in tables.items() if name in table]
        lines = [
            [f"  {run.name}", *_figure(figure, ranking.measure), "partial" if run.is_partial else ""]
            for run, figure in found
        ]
        sections.append([[name], *lines])
    print_line()
    print_table([f"{ranking.eval_set.name} by {field}", *_headings(ranking.measure), ""], sections)


def _headings(measure: Measure) -> list[str]:
    return ["rows", measure.name, "95% interval"]


def _figure(figure: Figure, measure: Measure) -> list[str]:
    return [f"{figure.rows:,}", measure.spell(figure.value), span(figure.interval, measure.spell)]


def _conclusion(ranking: Ranking) -> str:
    by_judge = f" ({ranking.judge})" if ranking.judge else ""
    subject = f"best {ranking.measure.name} on {ranking.eval_set.name}{by_judge}"
    if not ranking.best:
        return f"no {subject}: fewer than two runs can be ranked"
    text = f"{subject}: {ranking.best.run.name} at {ranking.measure.spell(ranking.best.figure.value)}"
    if close := [place.run.name for place in ranking.standing_at(WITHIN_NOISE)]:
        return f"{text}\n  within noise of it: {list_runs(close, 10)}"
    return f"{text}\n  {ranking.lead}"
