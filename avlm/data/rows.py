"""One eval row: its prompt and ground truth, or the reason why it can't be asked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from avlm.config.presets import Preset
from avlm.data.turns import Turn, clip_path, final_answer, raw_turns, read_turns, require_plain_turns, with_clip
from avlm.data.unused_fields import require_all_used, require_no_hidden_clip
from avlm.errors import RowError
from avlm.media.paths import Media, MediaRef, is_url

# The only keys that failed a row without a clip in format 1.
_MEDIA_KEYS_OF_FORMAT_1 = ("videos", "video_path", "video_sound", "clip", "image", "images", "audio", "audios")


@dataclass(frozen=True)
class Row:
    """A row of the data file, as it is asked."""

    index: int
    fields: dict[str, Any]  # as in the file
    turns: tuple[Turn, ...] = ()  # the prompt, ending with the question
    ground_truth: str = ""
    clip: Any = None  # its path, as in the file
    problem: str | None = None  # why the row can't be answered
    passed_over: str | None = None  # what would fail it, if its run had not begun in format 1
    columns: dict[str, Any] | None = None  # a flat row's cells, by the file's own headers

    @property
    def media(self) -> Media:
        return tuple(part for turn in self.turns for part in turn.parts if isinstance(part, MediaRef))

    def messages(self, *media: str) -> list[dict[str, str]]:
        """The prompt as a chat template takes it, with a text in each medium's place."""
        shown = iter(media)
        return [{"role": turn.role, "content": turn.content(shown)} for turn in self.turns]


class RowRules(NamedTuple):
    """What a run's settings say about reading a row."""

    preset: Preset = Preset()
    text_only: bool = False  # the clip is left out
    # Format 1 asked some rows that fail today. Its runs can't finish without them, since their data may not change.
    continues_format_1: bool = False
    locate: Callable[[str], MediaRef] = MediaRef  # given a clip's path as in the file
    trim: bool = False  # `start_time` and `end_time` give a stretch of the clip


def media_of(fields: dict[str, Any], rules: RowRules) -> Media:
    """Those of `parse_row`, if the row can be asked, and far quicker. It never raises."""
    path = None if rules.text_only else clip_path(fields)
    return (rules.locate(path),) if isinstance(path, str) else ()


def parse_row(index: int, fields: dict[str, Any], rules: RowRules) -> Row:
    preset, text_only, continues_format_1, locate, _ = rules
    ground_truth, clip = final_answer(fields, preset.keeps_parts_as_written), clip_path(fields)
    shown, passed_over = None if text_only else clip, None
    try:
        turns = read_turns(fields, preset.keeps_parts_as_written)
        end = max((place + 1 for place, turn in enumerate(turns) if turn.role == "user"), default=0)
        if not end:
            raise RowError("the row has no user turn")
        _require_local_path(shown)
        try:
            if clip is None and not text_only:
                _require_no_clip_meant(fields, turns)
            _require_nothing_dropped(fields, turns, end, shown)
        except RowError as error:
            if not continues_format_1 or (clip is None and not _was_asked_as_text(fields, turns[end - 1])):
                raise
            passed_over = str(error)
        asked = turns[:end] if preset.keeps_earlier_turns else [turns[end - 1]]
        prompt = with_clip(asked, None if shown is None else locate(shown))
        return Row(index, fields, prompt, ground_truth, clip, passed_over=passed_over)
    except RowError as error:
        return Row(index, fields, ground_truth=ground_truth, clip=clip, problem=str(error))


def _require_local_path(clip: Any) -> None:
    if clip is not None and not isinstance(clip, str):
        raise RowError(f"the clip's path should be one string, not a {type(clip).__name__}")
    if clip is not None and is_url(clip):
        raise RowError(f"{clip}: a URL, and only local files are opened; download it first")


def _require_no_clip_meant(fields: dict[str, Any], turns: list[Turn]) -> None:
    for item in (fields, *raw_turns(fields)):
        require_no_hidden_clip(item)
    if any(turn.has_clip for turn in turns):
        raise RowError("the row refers to a clip but gives no path")


def _require_nothing_dropped(fields: dict[str, Any], turns: list[Turn], end: int, clip: str | None) -> None:
    """The prompt is `turns[:end]`."""
    if not turns[end - 1].content().strip():
        raise RowError("the question is empty")
    if any(turn.role == "system" for turn in turns[end:]):
        raise RowError("a system turn follows the question; put it first")
    require_plain_turns(fields, clip)
    prompt = "\n".join(turn.content() for turn in turns[:end])
    require_all_used(fields, clip, prompt, "the row")
    for turn in raw_turns(fields):
        require_all_used(turn, clip, prompt, "a turn")


def _was_asked_as_text(fields: dict[str, Any], question: Turn) -> bool:
    """By format 1, for a row without a clip."""
    return bool(question.content()) and not question.has_clip and not any(map(fields.get, _MEDIA_KEYS_OF_FORMAT_1))
