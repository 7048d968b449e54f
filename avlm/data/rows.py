"""One eval row: its prompt and ground truth, or the reason why it can't be asked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from avlm.config.presets import Preset
from avlm.data import format_1
from avlm.data.placing import with_media
from avlm.data.row_media import RowMedia, first_named, plain_clip, read_media
from avlm.data.turns import Turn, final_answer, unmarked_turn, with_clip
from avlm.data.unused_fields import require_no_hidden_clip, require_nothing_dropped, system_text
from avlm.data.written import Fields, WrittenTurn, prompt_length, raw_turns, written_turns
from avlm.errors import RowError
from avlm.media.paths import Media, MediaRef


@dataclass(frozen=True)
class Row:
    """A row of the data file, as it is asked."""

    index: int
    fields: dict[str, Any]  # as in the file
    turns: tuple[Turn, ...] = ()  # the prompt, ending with the question
    ground_truth: str = ""
    clip: str | None = None  # the first medium's path, as in the file
    problem: str | None = None  # why the row can't be answered
    passed_over: str | None = None  # what would fail it or change its prompt, if its run had not begun in format 1
    columns: dict[str, Any] | None = None  # a flat row's cells, by the file's own headers

    @property
    def media(self) -> Media:
        return _media_in(self.turns)

    def messages(self, *media: str) -> list[dict[str, str]]:
        """The prompt as a chat template takes it, with a text in each medium's place."""
        shown = iter(media)
        return [{"role": turn.role, "content": turn.content(shown)} for turn in self.turns]


class RowRules(NamedTuple):
    """What a run's settings say about reading a row."""

    preset: Preset = Preset()
    text_only: bool = False  # all media are left out
    # Format 1 passed over fields that apply or fail today. Its runs go on so, since their data may not change.
    continues_format_1: bool = False
    locate: Callable[[str], MediaRef] = MediaRef  # given a clip's path as in the file
    trim: bool = False  # `start_time` and `end_time` give a stretch of the clip


def media_of(fields: Fields, rules: RowRules) -> Media:
    """Those of `parse_row`, if the row can be asked, and far quicker. It never raises."""
    if rules.text_only:
        return ()
    if path := plain_clip(fields, rules.trim) or (rules.continues_format_1 and format_1.clip_path(fields)):
        return (rules.locate(path),)
    try:
        media = read_media(fields, rules.trim).media
    except RowError:
        media = (first,) if (first := first_named(fields)) else ()
    if len(media) > 1 or rules.continues_format_1:  # the turns decide
        row = parse_row(0, fields, rules)
        if not row.problem:
            return row.media
    return tuple(_located(medium, rules) for medium in media)


def parse_row(index: int, fields: Fields, rules: RowRules) -> Row:
    truth = final_answer(fields, rules.preset.keeps_parts_as_written)
    turns: tuple[Turn, ...] = ()
    problem = passed_over = None
    try:
        turns = _prompt(fields, rules)
    except RowError as error:
        problem = str(error)
    if rules.continues_format_1:
        turns, problem, passed_over = _as_begun(fields, rules, turns, problem)
    clip = _first_path(fields, rules, turns)
    return Row(index, fields, tuple(_with_files(turn, rules) for turn in turns), truth, clip, problem, passed_over)


def _prompt(fields: Fields, rules: RowRules) -> tuple[Turn, ...]:
    """With paths as in the file."""
    written = written_turns(fields)
    named = None if rules.text_only else _named_media(fields, rules)
    if system := system_text(fields, written):
        written.insert(0, WrittenTurn("system", [(None, system)]))
    turns, end = _read(written, rules.preset)
    if named and not named.media:
        for item in (fields, *raw_turns(fields)):
            require_no_hidden_clip(item)
        if any(turn.has_clip for turn in turns):
            raise RowError("the row refers to a clip but gives no path")
    if not turns[end - 1].content().strip():
        raise RowError("the question is empty")
    if any(turn.role == "system" for turn in turns[end:]):
        raise RowError("a system turn follows the question; put it first")
    for turn in written:
        if turn.role != "user" and (kind := next((kind for kind, _ in turn.parts if kind), None)):
            raise RowError(f"the {kind} part is in the {turn.role}'s turn; move it to a user turn")
    require_nothing_dropped(fields, named, "\n".join(turn.content() for turn in turns[:end]))
    if named and named.counts_markers:
        return with_media(written[:end], named.media, rules.preset)
    return _with_one_clip(turns[:end], named.media[0] if named and named.media else None, rules.preset)


def _named_media(fields: Fields, rules: RowRules) -> RowMedia:
    path = plain_clip(fields, rules.trim)
    return RowMedia((MediaRef(path),)) if path else read_media(fields, rules.trim)


def _read(written: list[WrittenTurn], preset: Preset) -> tuple[list[Turn], int]:
    """All the turns, and how many of them make the prompt."""
    turns = [unmarked_turn(turn, preset.keeps_parts_as_written) for turn in written]
    end = prompt_length(written)
    if not end:
        raise RowError("the row has no user turn")
    return turns, end


def _with_one_clip(turns: list[Turn], clip: MediaRef | None, preset: Preset) -> tuple[Turn, ...]:
    return with_clip(turns if preset.keeps_earlier_turns else turns[-1:], clip)


def _as_begun(
    fields: Fields, rules: RowRules, today: tuple[Turn, ...], problem: str | None
) -> tuple[tuple[Turn, ...], str | None, str | None]:
    """The prompt, the problem and what is passed over, given today's prompt or problem."""
    path = None if rules.text_only else format_1.clip_path(fields)
    try:
        turns, end = _read(written_turns(fields), rules.preset)
        begun = _with_one_clip(turns[:end], MediaRef(path) if path else None, rules.preset)
        if begun == today:
            return begun, None, None
        format_1.require_was_asked(fields, turns[end - 1])
    except RowError as error:
        return (), problem or str(error), None
    return begun, None, problem or "the row has system text, frame settings or further media, which format 1 left out"


def _first_path(fields: Fields, rules: RowRules, turns: tuple[Turn, ...]) -> str | None:
    """It is the same with `text_only`, so that such a run's rows pair with another's."""
    if media := _media_in(turns):
        return media[0].path
    first = first_named(fields)
    if first and turns and rules.text_only and not plain_clip(fields, trim=False):
        return parse_row(0, fields, rules._replace(text_only=False)).clip
    return first.path if first else None


def _media_in(turns: tuple[Turn, ...]) -> Media:
    return tuple(part for turn in turns for part in turn.parts if isinstance(part, MediaRef))


def _with_files(turn: Turn, rules: RowRules) -> Turn:
    return Turn(turn.role, tuple(part if isinstance(part, str) else _located(part, rules) for part in turn.parts))


def _located(medium: MediaRef, rules: RowRules) -> MediaRef:
    if medium.frames:
        medium = medium._replace(frames=tuple(rules.locate(frame).path for frame in medium.frames))
    return MediaRef(rules.locate(medium.path).path, *medium[1:])
