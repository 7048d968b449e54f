"""The importer of the earlier tool's outputs: all that must be inferred because its files differ from ours."""

import json
from dataclasses import replace
from pathlib import Path

from avlm.evals.record import Prediction, Question, without_placeholders


def with_cut_thoughts_marked(rows: list[Prediction]) -> list[Prediction]:
    """It records no finish_reason. Where most of a run's thoughts end, one without an end was cut."""
    ended = list(map(_has_ended_a_thought, rows))
    if 2 * sum(ended) <= len(rows):
        return rows
    return [
        row if has_ended or "finish_reason" in row.record else replace(row, is_cut_off=True, is_thinking=True)
        for row, has_ended in zip(rows, ended, strict=True)
    ]


def doubt_about_thoughts(rows: list[Prediction]) -> str | None:
    """A caveat, where too few thoughts end to tell whether the run had reasoning on."""
    unsure = [row for row in rows if "finish_reason" not in row.record and not row.is_thinking]
    if not 0 < (ended := sum(map(_has_ended_a_thought, unsure))) < len(unsure):
        return None
    return (
        f"only {ended:,} replies end a thought with </think>. If the run had reasoning on, the other "
        f"{len(unsure) - ended:,} were cut off, and their unfinished thoughts are scored as answers"
    )


def _has_ended_a_thought(row: Prediction) -> bool:
    return "</think>" in str(row.record.get("reasoning_trace"))


def comparable_question(row: Question) -> str:
    """The same text from either tool: it joins a question's parts differently, and leaves <video> in it."""
    return "".join(without_placeholders(row.question).split())


def may_have_written(verdicts: Path) -> bool:
    """Whether a judge's file is not surely ours, which records its prompt."""
    try:
        return "sha256" not in json.loads(verdicts.read_bytes())["metadata"]["prompt"]
    except (OSError, ValueError, LookupError, TypeError):
        return True
