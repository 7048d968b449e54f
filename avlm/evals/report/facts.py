"""The report's tables of failures, times and settings."""

import re
from collections import Counter
from typing import Any, NamedTuple

from avlm.config.part import DEFAULT_SOURCE, spell_value
from avlm.evals.comparison.gather import Comparison
from avlm.evals.comparison.runs import Run
from avlm.evals.comparison.settings import FINGERPRINTED, Differences, answer_settings, compared_keys

MAX_CAUSES = 20
_OF_NO_CONSEQUENCE = ("inference_name", "base_output_dir", "resume", "shown_like")
_NUMBER = re.compile(r"\d[\d,.]*")


class Failures(NamedTuple):
    """The rows that went wrong, by cause."""

    lines: dict[str, Counter[Run]]  # the commonest first
    line_of: dict[str, str]  # by an answer's own cause


def failures(runs: list[Run]) -> Failures:
    """Causes that differ only in their numbers count as one, in the words of the first."""
    counts = {run: Counter(cause for answer in run.answers for cause in answer.causes) for run in runs}
    wording: dict[str, str] = {}
    line_of, totals = {}, Counter[str]()
    for count in counts.values():
        for cause, rows in count.items():
            line_of[cause] = wording.setdefault(_NUMBER.sub("", cause), cause)
            totals[line_of[cause]] += rows
    lines = {line: Counter[Run]() for line, _ in totals.most_common(MAX_CAUSES)}
    others = f"{len(totals) - len(lines):,} other causes"
    line_of = {cause: line if line in lines else others for cause, line in line_of.items()}
    for run, count in counts.items():
        for cause, rows in count.items():
            lines.setdefault(line_of[cause], Counter())[run] += rows
    return Failures(lines, line_of)


def phases(runs: list[Run]) -> dict[str, dict[Run, float]]:
    """Seconds, summed over a run's attempts."""
    totals: dict[str, dict[Run, float]] = {}
    for run in runs:
        for attempt in run.info.attempts if run.info else []:
            for phase, seconds in attempt.seconds.items():
                times = totals.setdefault(phase.replace("_", " "), {})
                times[run] = times.get(run, 0) + seconds
    return totals


def settings(comparison: Comparison) -> Differences:
    """Those that differ, unless a sweep varies them. If only one run recorded any, those that it set."""
    described = {run: _describe(run) for run in comparison.runs if run.info}
    hidden = set(_OF_NO_CONSEQUENCE)
    if comparison.has_sweep:
        hidden |= {*compared_keys(member.cell for member in comparison.members if member.cell), "video_root"}
        hidden |= {f"fingerprint of the {name}" for name, key in FINGERPRINTED.items() if key in hidden}
        hidden |= {"fingerprint of the selection"}
    found: Differences = {}
    for run, values in described.items():
        for key, value in values.items():
            if key not in hidden or key in comparison.unvaried:
                found.setdefault(key, {}).setdefault(value, []).append(run)
    if len(described) == 1:
        sources = next(run.info.sources for run in described if run.info)
        return {key: runs for key, runs in found.items() if sources.get(key, DEFAULT_SOURCE) != DEFAULT_SOURCE}
    return {key: runs for key, runs in found.items() if len(runs) > 1}


def _describe(run: Run) -> dict[str, str]:
    assert run.info
    values: dict[str, Any] = dict(run.settings)
    values |= {f"fingerprint of the {name}": digest and digest[:12] for name, digest in run.info.fingerprints.items()}
    if attempts := run.info.attempts:
        values["ranks"] = attempts[-1].ranks
        values |= {f"version of {name}": version for name, version in attempts[-1].versions.items()}
    return {key: spell_value(value) for key, value in values.items()} | answer_settings(run)
