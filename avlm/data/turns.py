"""The turns of a prompt, and how a row with one clip or none gets them."""

from collections.abc import Iterable
from typing import NamedTuple

from avlm.data.markers import without_markers
from avlm.data.written import Fields, WrittenTurn, raw_turns, read_turn
from avlm.errors import RowError
from avlm.media.paths import MediaRef

_CLIPS_PLACE = MediaRef("")  # in a turn as it is read, before the row's clip is known to belong there


class Turn(NamedTuple):
    """One message: its texts, none of them empty, and its media, in the order in which they are shown."""

    role: str
    parts: tuple[str | MediaRef, ...]

    @property
    def has_clip(self) -> bool:
        return MediaRef in map(type, self.parts)

    def content(self, shown: Iterable[str] = ()) -> str:
        """With the next of `shown` in each medium's place."""
        texts = iter(shown)
        return "".join([part if isinstance(part, str) else next(texts, "") for part in self.parts])


def make_turn(role: str, *parts: str | MediaRef | None) -> Turn:
    return Turn(role, tuple(filter(None, parts)))


def unmarked_turn(turn: WrittenTurn, as_written: bool) -> Turn:
    """Its text without markers, and one place for a clip if it has a marker or a media part."""
    role, texts = turn.role, [text for kind, text in turn.parts if not kind]
    if turn.is_sharegpt:
        if role == "assistant":
            return make_turn(role, texts[0])
        text = without_markers(texts[0].replace("<video-sound>", ""))  # this form's own marker counts anywhere
        return make_turn(role, _CLIPS_PLACE if text != texts[0] else None, text.strip())
    clip_at = next((place for place, (kind, _) in enumerate(turn.parts) if kind), None)
    unmarked = texts if role == "assistant" else [without_markers(text) for text in texts]
    joiner, first = ("", clip_at or 0) if as_written else ("\n", 0)
    before, after = (joiner.join(filter(None, side)) for side in (unmarked[:first], unmarked[first:]))
    place = _CLIPS_PLACE if clip_at is not None or unmarked != texts else None
    return make_turn(role, before.lstrip(), place, after.rstrip() if before.strip() else after.strip())


def final_answer(fields: Fields, as_written: bool) -> str:
    """The last turn, if it is the assistant's. It is read alone, so that a row that fails still counts in a score."""
    try:
        last = raw_turns(fields)[-1]
        turn = unmarked_turn(read_turn(last, is_sharegpt=bool(last.get("from"))), as_written)
    except (RowError, IndexError):
        return ""
    return turn.content() if turn.role == "assistant" else ""


def with_clip(turns: list[Turn], clip: MediaRef | None) -> tuple[Turn, ...]:
    """The clip is shown in the first user turn that gives its place, or else in the first user turn."""
    questions = [turn for turn in turns if turn.role == "user"]
    after_text = [turn for turn in questions if _CLIPS_PLACE in turn.parts[1:]]
    showing = (after_text or [turn for turn in questions if turn.has_clip] or questions)[0]
    prompt = []
    for turn in turns:
        if clip and turn is showing:
            parts = turn.parts if turn.has_clip else (_CLIPS_PLACE, *turn.parts)
            prompt.append(make_turn(turn.role, *(clip if part is _CLIPS_PLACE else part for part in parts)))
        else:
            prompt.append(without_clip(turn))
    return tuple(prompt)


def without_clip(turn: Turn) -> Turn:
    return make_turn(turn.role, without_markers(turn.content()))
