"""A row's record in the journals and the predictions."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from avlm.data.rows import Row
from avlm.media.paths import Media, MediaRef

Record = dict[str, Any]
SUCCESS = "success"
FAILED = "failed"
MCQ = "mcq"
OPEN_ENDED = "open_ended"
_BY_LETTERS = {"mcq": MCQ, "multiplechoice": MCQ, "openended": OPEN_ENDED}


class Shown(NamedTuple):
    """What the model was given."""

    messages: list[dict[str, str]]
    prompt_tokens: int
    frame_indices: list[int]
    used_audio: bool
    opens_thought: bool = False
    asks_for_choices: bool = False  # `choice_probs`


class Answer(NamedTuple):
    """The text that the model generated for a row, and how it ended."""

    text: str
    finish_reason: str | None
    tokens: int
    began_thinking: bool = False  # the prompt opened a thought
    thought: tuple[int, bool] | None = None  # its tokens, and whether the budget shut it
    choice_logprobs: Mapping[str, float] | None = None

    @property
    def prediction(self) -> str:
        """What follows the thought. A thought that was cut off is no answer, and must not be graded as one."""
        _, closed, after = self.text.rpartition("</think>")
        is_thinking = after.lstrip().startswith("<think>") or (self.began_thinking and not closed)
        return "" if is_thinking and self.finish_reason == "length" else after.strip()

    def fields(self, has_choices: bool) -> Record:
        fields: Record = {
            "prediction": self.prediction,
            "reasoning_trace": self.text,
            "finish_reason": self.finish_reason,
            "generated_tokens": self.tokens,
        }
        if self.thought:
            fields["thinking_tokens"], fields["thought_shut"] = self.thought
        if has_choices:
            fields["choice_probs"], fields["choice_mass"] = _normalised(self.choice_logprobs or {})
        return fields


def _normalised(logprobs: Mapping[str, float]) -> tuple[dict[str, float], float] | tuple[None, None]:
    """The letters' shares, and the probability that they hold together."""
    if (highest := max(logprobs.values(), default=-math.inf)) == -math.inf:
        return None, None
    weights = {letter: math.exp(logprob - highest) for letter, logprob in logprobs.items()}
    total = sum(weights.values())
    return {letter: weight / total for letter, weight in weights.items()}, min(1.0, total * math.exp(highest))


def is_multiple_choice(row: Row) -> bool:
    return bool(clean_evaluation_type(row.fields.get("evaluation_type")) == MCQ)


def make_record(row: Row, shown: Shown | None = None, *answers: Answer, error: str | None = None) -> Record:
    """Takes either an answer for each sample, or an error."""
    fields = row.fields
    record = {
        "index": row.index,
        "id": fields.get("id"),
        "class": fields.get("class"),
        "super_category": fields.get("super_category"),
        "fine_category": fields.get("fine_category"),
        "evaluation_type": clean_evaluation_type(fields.get("evaluation_type")),
        "video-sound": row.clip,
        "start_time": fields.get("start_time"),
        "end_time": fields.get("end_time"),
        "ground_truth": row.ground_truth,
        "prediction": "",
        "inference_status": SUCCESS if answers else FAILED,
        "conversations": shown.messages if shown else row.messages(),
        "reasoning_trace": "",
        "metadata": fields.get("metadata"),
        "finish_reason": None,
        "error": error,
        "prompt_tokens": shown.prompt_tokens if shown else None,
        "generated_tokens": 0,
        "frame_indices": shown.frame_indices if shown else None,
        "used_audio": shown.used_audio if shown else False,
    }
    if answers:
        has_choices = bool(shown and shown.asks_for_choices) and is_multiple_choice(row)
        samples = [answer.fields(has_choices) for answer in answers]
        record |= samples[0] | ({"samples": samples} if len(samples) > 1 else {})
    if row.columns is not None:
        record["columns"] = row.columns
    if row.media and not _is_one_whole_video(row.media):
        record["media"] = [_without_defaults(medium) for medium in row.media]
    return record


def _is_one_whole_video(media: Media) -> bool:
    return media == (MediaRef(media[0].path),)


def _without_defaults(medium: MediaRef) -> dict[str, Any]:
    plain = MediaRef._field_defaults
    return {name: value for name, value in medium._asdict().items() if name not in plain or value != plain[name]}


def clean_evaluation_type(value: Any) -> Any:
    """`mcq` or `open_ended`, whatever its case, spaces, hyphens and underscores. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    return _BY_LETTERS.get(re.sub(r"[\W_]", "", value).lower(), value)
