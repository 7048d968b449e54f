"""Reads a judge's file back, ours or the earlier tool's, and keeps only the verdicts on today's predictions."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from avlm.evals.judge import verdict
from avlm.evals.judge.results import DETAILS, judging_caveats
from avlm.evals.judge.verdict import Cause, Failure, Judged, Verdict, failure_without_asking, looks_cut_off
from avlm.evals.outputs import json_path
from avlm.evals.predictions import Predictions
from avlm.evals.record import Prediction
from avlm.runs.records import OPEN_ENDED


class _Statistics(BaseModel):
    total_entries: int
    mean_score: float
    mean_score_with_unanswered: float | None = None


class _Prompt(BaseModel):
    source: str
    sha256: str


class _Metadata(BaseModel):
    model_used: str = "unknown"
    metadata_mode: str = "unknown"
    reasoning_effort: str | None = None
    cut_off_replies_fail: bool = False
    prompt: _Prompt | None = None
    predictions: dict[str, Any] = {}


class _File(BaseModel):
    statistics: _Statistics
    results: list[dict[str, Any]]
    metadata: _Metadata = _Metadata()


@dataclass
class SavedVerdicts:
    """The verdicts that a folder holds on its present predictions."""

    judged: list[Judged] = field(default_factory=list)
    judge: str | None = None  # in words; scores are comparable only if it is equal
    caveats: list[str] = field(default_factory=list)
    is_limited: bool = False  # by max_llm_judge_samples
    is_whole: bool = False  # every entry of the file found its row


def read_saved(predictions: Predictions) -> SavedVerdicts:
    path, rows = json_path(predictions, DETAILS), predictions.of_kind(OPEN_ENDED)
    if not rows or not path.exists():
        return SavedVerdicts()
    try:
        file = _File.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return SavedVerdicts(caveats=[f"{path.name} can't be read, so no verdict is shown; run `avlm judge` again"])
    is_current = file.metadata.predictions.get("sha256") == predictions.digest
    names = _telling_keys(file.results, rows)
    entries = {tuple(str(entry[name]) for name in names): entry for entry in file.results if "score" in entry}
    if not entries or not names:
        caveat = f"{path.name} has no scores that can be matched to rows"
        if is_current and (mean := file.statistics.mean_score_with_unanswered):
            caveat += f". Its mean score, with unanswered rows as 1, is {mean:.2f}"
        return SavedVerdicts(caveats=[caveat])

    saved = SavedVerdicts(judge=_describe(file.metadata), is_limited=file.statistics.total_entries < len(rows))
    stale = 0
    for row in rows[: file.statistics.total_entries]:
        entry = entries.get(_key(row, names), {})
        if failure := failure_without_asking(row):
            saved.judged.append(Judged(row, failure))
        elif is_current or not entry or _is_about(entry, row):
            saved.judged.append(Judged(row, read_entry(entry, file.metadata.cut_off_replies_fail)))
        else:
            stale += 1
    placed = entries.keys() & {_key(row, names) for row, _ in saved.judged}
    saved.is_whole = not stale and len(placed) == len(file.results)
    if stale:
        saved.caveats.append(f"{stale:,} verdicts are left out, as they may be on old answers; run `avlm judge` again")
    saved.caveats += judging_caveats(saved.judged, len(rows) - stale)
    return saved


def _telling_keys(entries: list[dict[str, Any]], rows: list[Prediction]) -> tuple[str, ...]:
    """Ids may repeat, and so do indices in predictions that were joined from several runs."""
    for names in (("index",), ("id",), ("index", "id")):
        are_unique = len({_key(row, names) for row in rows}) == len(rows)
        if are_unique and all(name in entry for entry in entries for name in names):
            return names
    return ()


def _key(row: Prediction, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(str(getattr(row, name)) for name in names)


def _describe(metadata: _Metadata) -> str:
    prompt = metadata.prompt
    words = f"prompt {prompt.sha256[:8]} ({prompt.source})" if prompt else "the earlier tool's prompt"
    effort = f" at reasoning_effort {metadata.reasoning_effort}" if metadata.reasoning_effort else ""
    return f"{metadata.model_used}{effort}, {words}, metadata_mode {metadata.metadata_mode}"


def _is_about(entry: dict[str, Any], row: Prediction) -> bool:
    texts = str(entry.get("pred")).strip(), str(entry.get("gt", row.truth)).strip()
    return texts == (row.answer, row.truth) and entry.get("id", row.id) == row.id


def read_entry(entry: dict[str, Any], cut_off_replies_fail: bool) -> Verdict | Failure:
    score = entry.get("score")
    if entry.get("error") or not isinstance(score, int | float) or not verdict.LOWEST <= score <= verdict.HIGHEST:
        return Failure(Cause.ENDPOINT, str(entry.get("error") or "the file has no verdict for this row"))
    if not cut_off_replies_fail and looks_cut_off(str(entry.get("raw_response_text"))):
        return Failure(Cause.UNREADABLE_REPLY, "the judge's reply looks cut off; run `avlm judge` again")
    return Verdict(round(score), str(entry.get("reasoning") or ""), [], [], "", "")
