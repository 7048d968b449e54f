"""The report's tables: a line for each fact, with a cell for each run."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from avlm.config.part import DEFAULT_SOURCE, spell_value
from avlm.evals.choices.grading import Standing
from avlm.evals.judge.verdict import Cause, Failure
from avlm.evals.record import Prediction
from avlm.evals.report.rows import UNKNOWN_TYPE
from avlm.evals.report.runs import Run
from avlm.runs.records import OPEN_ENDED

MAX_CAUSES = 20
_OF_NO_CONSEQUENCE = ("inference_name", "base_output_dir", "resume")
_CUT_OFF = "Cut off before an answer"
_NUMBER = re.compile(r"\d[\d,.]*")


def failures(runs: list[Run]) -> list[tuple[str, list[int]]]:
    """The commonest first. Causes that differ only in their numbers count as one, in the words of the first."""
    wording: dict[str, str] = {}
    counts = [Counter(wording.setdefault(_NUMBER.sub("", cause), cause) for cause in _causes(run)) for run in runs]
    causes = [cause for cause, _ in sum(counts, Counter[str]()).most_common()]
    lines = [(cause, [count[cause] for count in counts]) for cause in causes[:MAX_CAUSES]]
    if rest := causes[MAX_CAUSES:]:
        lines.append((f"{len(rest):,} other causes", [sum(count[cause] for cause in rest) for count in counts]))
    return lines


def _causes(run: Run) -> Iterator[str]:
    yield from (f"Inference failed: {_without_clip(row)}" for row in run.predictions.rows if row.error)
    for grade in run.grades:
        if grade.outcome == Standing.CUT_OFF:
            yield _CUT_OFF
        elif grade.outcome == Standing.UNREAD:
            yield "No choice could be read"
        elif grade.outcome == Standing.UNSCORED:
            yield f"Not scored: {grade.truth.problem}"
    yield from (UNKNOWN_TYPE for _ in run.predictions.of_no_known_kind())
    for row in run.predictions.of_kind(OPEN_ENDED):
        if not row.error and (row.is_thinking or not row.answer):
            yield _CUT_OFF if row.is_cut_off else "The answer is empty"
    for _, result in run.verdicts.judged:
        if isinstance(result, Failure) and result.cause != Cause.NO_ANSWER:
            yield f"Not judged: {result.message[:200]}"


def _without_clip(row: Prediction) -> str:
    name = (row.clip or "").rpartition("/")[2]
    return str(row.error).rpartition(f"{name}: ")[2][:200] if name else str(row.error)[:200]


def phases(runs: list[Run]) -> list[tuple[str, list[float | None]]]:
    """Seconds, summed over a run's attempts."""
    totals: list[Counter[str]] = [Counter() for _ in runs]
    for run, total in zip(runs, totals, strict=True):
        for attempt in run.predictions.info.attempts if run.predictions.info else []:
            total.update(attempt.seconds)
    names = dict.fromkeys(phase for total in totals for phase in total)
    return [(name.replace("_", " "), [total.get(name) for total in totals]) for name in names]


def settings(runs: list[Run]) -> list[tuple[str, list[str]]]:
    """Those that differ. If only one run recorded any, those that it didn't leave at their defaults."""
    described = [_describe(run) for run in runs]
    recorded = [values for values in described if values]
    keys = [key for key in dict.fromkeys(key for values in recorded for key in values) if key not in _OF_NO_CONSEQUENCE]
    if len(recorded) == 1:
        sources = next(run.predictions.info.sources for run in runs if run.predictions.info)
        keys = [key for key in keys if sources.get(key, DEFAULT_SOURCE) != DEFAULT_SOURCE]
    else:
        keys = [key for key in keys if len({values.get(key) for values in recorded}) > 1]
    return [(key, [values.get(key, "not recorded") for values in described]) for key in keys]


def _describe(run: Run) -> dict[str, str]:
    if not (info := run.predictions.info):
        return {}
    values: dict[str, Any] = info.settings | {"dtype": info.dtype}
    values |= {f"fingerprint of the {name}": digest and digest[:12] for name, digest in info.fingerprints.items()}
    if info.attempts:
        values["ranks"] = info.attempts[-1].ranks
        values |= {f"version of {name}": version for name, version in info.attempts[-1].versions.items()}
    return {key: spell_value(value) for key, value in values.items()}
