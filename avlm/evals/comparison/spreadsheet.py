"""scores.csv: a line for each run or cell."""

from pathlib import Path
from typing import Any

from avlm.evals.comparison.extras import ACCURACY_COLUMNS, accuracies_of, numbers_of
from avlm.evals.comparison.gather import Comparison
from avlm.evals.comparison.measures import ACCURACY, JUDGE, Figure
from avlm.evals.comparison.members import Member
from avlm.evals.comparison.ranking import Place, Ranking
from avlm.evals.comparison.runs import Run
from avlm.evals.comparison.settings import answer_settings, compared_keys
from avlm.evals.comparison.steps import checkpoint_step
from avlm.evals.csv_file import write_csv
from avlm.evals.figures import in_order

_PREFIXES = {ACCURACY: "accuracy", JUDGE: "judge_score"}
_SWITCHES: dict[str | None, bool] = {"true": True, "false": False}
Line = dict[str, Any]


def write_scores(comparison: Comparison, path: Path) -> Path:
    runs = {run.name: run for run in comparison.runs}
    keys = compared_keys(member.cell for member in comparison.members)
    lines = {member.name: _about(member, runs.get(member.name), keys, comparison) for member in comparison.members}
    for eval_set in comparison.sets:
        for run in eval_set.runs:
            lines[run.name]["eval_set"] = eval_set.name
    columns = dict.fromkeys(next(iter(lines.values())))
    rankings = sorted(comparison.rankings, key=lambda ranking: ranking.measure != ACCURACY)
    places = [(ranking, place) for ranking in rankings for place in ranking.places]
    scores = [(place.run, _scores(ranking, place)) for ranking, place in places]
    splits = [(place.run, _splits(ranking, place, comparison.fields)) for ranking, place in places]
    extras = [(run, _extras(run, comparison.runs)) for run in comparison.runs]
    for run, added in scores + extras + splits:
        lines[run.name] |= added
        columns |= dict.fromkeys(added)

    table = [list(columns), *([_rounded(line.get(column)) for column in columns] for line in lines.values())]
    is_ascii = all(str(value).isascii() for line in table for value in line)
    return write_csv(path, table, "ascii" if is_ascii else "utf-8-sig")  # a script may not expect the mark


def _rounded(value: Any) -> Any:
    return round(value, 6) if isinstance(value, float) else value


def _about(member: Member, run: Run | None, keys: list[str], comparison: Comparison) -> Line:
    values = (answer_settings(run) if run else {}) | (member.cell.values if member.cell else {})
    return {
        "run": member.name,
        **{key: _SWITCHES.get(values.get(key), values.get(key)) for key in keys},
        "step": checkpoint_step(values),
        "eval_set": None,
        "state": "no scores" if not run else "partial" if run.is_partial else "whole",
        "problem": comparison.absent.get(member.name) or (member.cell and member.cell.error),
        "rule": comparison.rule,
        "rows": run and len(run.questions),
        "failed": run and run.failed,
    }


def _scores(ranking: Ranking, place: Place) -> Line:
    prefix, run = _PREFIXES[ranking.measure], place.run
    line = _figure(prefix, place.figure) | _figure(f"{prefix}_vs_best", place.difference)
    line[f"{prefix}_standing"] = place.standing
    if ranking.measure == JUDGE:
        return line | {"unanswered": run.unanswered(JUDGE), "judge": ranking.judge}
    return line | {
        "macro_accuracy": run.macro.mean,
        "chance": place.figure.chance,
        "unread": run.choices["num_parse_failed"],
    }


def _extras(run: Run, among: list[Run]) -> Line:
    line: Line = {}
    for name, figure in accuracies_of(run, among).items():
        line |= _figure(ACCURACY_COLUMNS[name], figure)
    return line | numbers_of(run)


def _splits(ranking: Ranking, place: Place, fields: list[str]) -> Line:
    line: Line = {}
    for field in fields:
        table = place.run.splits[ranking.measure, field]
        for name in in_order(table):
            line |= _figure(f"{_PREFIXES[ranking.measure]}[{field}={name}]", table[name])
    return line


def _figure(name: str, figure: Figure | None) -> Line:
    low, high = (figure and figure.interval) or (None, None)
    return {
        name: figure and figure.value,
        f"{name}_low": low,
        f"{name}_high": high,
        f"{name}_rows": figure and figure.rows,
    }
