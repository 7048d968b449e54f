"""What the judge is asked to reply, and how its reply is read."""

import json
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from avlm.evals.record import Prediction

LOWEST, HIGHEST = 1, 10
REPLY_FORMAT = """Reply with one JSON object and nothing else. Its keys:
"reasoning": one or two sentences that compare the candidate with the reference
"strengths": a list of what the candidate has right
"weaknesses": a list of what it has wrong or lacks
"metadata_alignment": a few words on whether the metadata supports it, or "" if there is none
"score": a whole number from 1 to 10"""
_TEXT = {"type": "string"}
_PROPERTIES = {
    "reasoning": _TEXT,
    "strengths": {"type": "array", "items": _TEXT},
    "weaknesses": {"type": "array", "items": _TEXT},
    "metadata_alignment": _TEXT,
    "score": {"type": "integer", "enum": list(range(LOWEST, HIGHEST + 1))},
}
REPLY_SCHEMA = {
    "type": "object",
    "properties": _PROPERTIES,
    "required": list(_PROPERTIES),
    "additionalProperties": False,
}

_THOUGHT_START = re.compile(r"<(?:think|thinking|thought)>|\[THINK\]")
_THOUGHT_END = re.compile(r"</(?:think|thinking|thought)>|\[/THINK\]")


class Cause(StrEnum):
    """Why a row has no verdict. The values are the earlier tool's categories."""

    EMPTY_REPLY = "empty_response"
    UNREADABLE_REPLY = "parse_error"
    TIMEOUT = "timeout"
    ENDPOINT = "api_failed"
    REFUSED = "other"
    NO_TRUTH = "missing_gt"
    NO_ANSWER = "missing_pred"


@dataclass(frozen=True)
class Verdict:
    """The judge's score for one answer, with its reasons."""

    score: int
    reasoning: str
    strengths: list[str]
    weaknesses: list[str]
    metadata_alignment: str
    reply: str


@dataclass(frozen=True)
class Failure:
    """What stands in place of a verdict."""

    cause: Cause
    message: str
    reply: str = ""


class Judged(NamedTuple):
    """A row and what the judge made of it."""

    row: Prediction
    result: Verdict | Failure


def failure_without_asking(row: Prediction) -> Failure | None:
    if row.truth.lower() in ("", "nan", "null", "n/a"):  # but "None" may answer a question
        return Failure(Cause.NO_TRUTH, "the row has no ground_truth")
    if row.error:
        return Failure(Cause.NO_ANSWER, f"inference failed: {row.error}")
    if row.is_thinking or not row.answer:
        problem = "the token limit came before the answer" if row.is_cut_off else "the prediction is empty"
        return Failure(Cause.NO_ANSWER, problem)
    return None


def read_object(reply: str) -> dict[str, Any] | Failure:
    """The JSON object in a reply that came to its end."""
    before, body, after = _around_the_object(reply)
    if not (before + body + after).strip():
        return Failure(Cause.EMPTY_REPLY, "the judge's reply is empty", reply)
    if _THOUGHT_START.search(before + after):
        return Failure(Cause.UNREADABLE_REPLY, "the judge's reply is a thought that never ended", reply)
    try:
        return json.loads(body, strict=False)
    except (ValueError, RecursionError):
        return Failure(Cause.UNREADABLE_REPLY, "the judge's reply is not one JSON object", reply)


def read_verdict(reply: str) -> Verdict | Failure:
    """A score that is missing or off the scale is never mended."""
    if isinstance(fields := read_object(reply), Failure):
        return fields
    if (score := _score(fields.get("score"))) is None:
        return Failure(Cause.UNREADABLE_REPLY, f"the judge's reply has no score from {LOWEST} to {HIGHEST}", reply)
    reasoning, alignment = (str(fields.get(key) or "") for key in ("reasoning", "metadata_alignment"))
    strengths, weaknesses = _texts(fields.get("strengths")), _texts(fields.get("weaknesses"))
    return Verdict(score, reasoning, strengths, weaknesses, alignment, reply)


def looks_cut_off(reply: str) -> bool:
    """Whether a reply that was saved without its finish_reason may be a draft in the midst of a thought.

    Many templates open the thought in the prompt, so no tag tells. Text on both sides of the object does, and so does
    a last sentence without an end.
    """
    before, _, after = _around_the_object(reply)
    before, after = (re.sub(r"```\w*", "", text).strip() for text in (before, after))
    is_in_a_thought = bool(before) and not _THOUGHT_END.search(reply)
    return bool(after) and (is_in_a_thought or not after.endswith((".", "!")))


def _around_the_object(reply: str) -> tuple[str, str, str]:
    """What follows any thought, in three parts: the middle one is from its first `{` to its last `}`."""
    text = _THOUGHT_END.split(reply)[-1]
    start, end = text.find("{"), text.rfind("}") + 1
    return (text[:start], text[start:end], text[end:]) if 0 <= start < end else (text, "", "")


def _score(value: Any) -> int | None:
    try:
        number = float(str(value))  # by way of text, so that `true` is no 1
    except ValueError:
        return None
    return round(number) if LOWEST <= number <= HIGHEST else None


def _texts(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value]) if item]
