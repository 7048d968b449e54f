"""A row's turns, from the HF form (`conversation`) or the ShareGPT form (`conversations`)."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from avlm.data.unused_fields import names_only
from avlm.errors import RowError
from avlm.media.paths import MediaRef

_CLIPS_PLACE = MediaRef("")  # in a turn as it is read, before the row's clip is known to belong there
_VIDEO_PART_TYPES = ("video", "video-sound", "video_sound")
_PATH_KEYS = ("path", "video", "video-sound")
_SEVERAL_CLIPS = "the row has several clips among its content parts, and only one can be shown"
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_MEDIUM = r"(?:video(?:[-_]sound)?|image|img|audio|sound|speech|vision)"
_NAME = rf"(?:(?:start|end)_of_)?{_MEDIUM}(?:[ _]?\d+|_start|_end|_pad|_bos|_eos)?|so_embedding"
_MARKER = rf"(?:</?(?:{_NAME})>|<\|(?:{_NAME})\|>)"
_OWN_LINE = re.compile(rf"^[^\S\n]*+(?:{_MARKER}[^\S\n]*+)++(?:\n|\Z)", re.IGNORECASE | re.MULTILINE)
_AT_THE_START = re.compile(rf"\A(?:\s*+{_MARKER})++", re.IGNORECASE)
_SERIES = re.compile(rf"(?:{_MARKER}\s*+)++", re.IGNORECASE)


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


def clip_path(fields: dict[str, Any]) -> Any:
    """The clip's path as the row has it, or None."""
    if path := fields.get("video-sound") or fields.get("video"):
        return path
    for part in _parts(fields):
        if part.get("type") == "video" or _kind(part) in _VIDEO_PART_TYPES:
            return _part_path(part)
    return None


def raw_turns(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The turns as they are in the file."""
    if (conversation := _hf_conversation(fields)) is not None:
        return _objects(conversation, "conversation")
    if fields.get("conversations") is None:
        raise RowError("the row has neither `conversation` nor `conversations`")
    return _objects(fields["conversations"], "conversations")


def read_turns(fields: dict[str, Any], as_written: bool) -> list[Turn]:
    if _hf_conversation(fields) is None:
        return [_sharegpt_turn(turn) for turn in raw_turns(fields)]
    if len({str(_part_path(part)) for part in _video_parts(fields)}) > 1:
        raise RowError(_SEVERAL_CLIPS)
    return [_hf_turn(turn, as_written) for turn in raw_turns(fields)]


def final_answer(fields: dict[str, Any], as_written: bool) -> str:
    """The last turn, if it is the assistant's. It is read alone, so that a row that fails still counts in a score."""
    try:
        last = raw_turns(fields)[-1]
        turn = _sharegpt_turn(last) if "from" in last else _hf_turn(last, as_written)
    except (RowError, IndexError):
        return ""
    return turn.content() if turn.role == "assistant" else ""


def _require_one_conversation(forms: dict[str, dict[str, Any]]) -> None:
    """A row may hold it in several forms, if they say the same."""
    if len(forms) > 1 and len({_said(form) for form in forms.values()}) > 1:
        raise RowError(f"the row's `{'` and `'.join(forms)}` differ, and only one can be asked; remove the other")


def _forms(fields: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each of the row's conversations, as a row of its own."""
    return {key: {key: fields[key]} for key in ("conversation", "conversations", "messages") if fields.get(key)}


def _said(fields: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    return tuple((turn.role, turn.content().strip()) for turn in read_turns(fields, as_written=True))


def require_plain_turns(fields: dict[str, Any], clip: str | None) -> None:
    """Fails a row whose turns hold more than one conversation, with the one clip and some text."""
    forms = _forms(fields)
    _require_one_conversation(forms)
    if len(_video_parts(fields)) > 1:
        raise RowError(_SEVERAL_CLIPS)
    for turn in raw_turns(fields):
        if _video_parts({"conversation": [turn]}) and (role := _role(turn.get("role"))) != "user":
            raise RowError(f"a video part is in the {role}'s turn; move it to a user turn")
    for part in (part for form in forms.values() for part in _parts(form)):
        kind = _kind(part)
        used = ("type", *_PATH_KEYS) if kind in _VIDEO_PART_TYPES else ("type", "text")
        # Rows that went through parquet have every part's keys, most of them null.
        unused = [key for key, value in part.items() if key not in used and value not in (None, "", [], {})]
        if unused:
            raise RowError(f"a {kind} part has `{unused[0]}`, which avlm doesn't apply; remove it from the row")
        if other := [key for key in _PATH_KEYS if part.get(key) and not names_only(clip, part[key])]:
            raise RowError(f"a video part's `{other[0]}` is not the row's clip, {clip}, and only one can be shown")


def _hf_conversation(fields: dict[str, Any]) -> Any:
    if fields.get("conversation") is not None or fields.get("conversations") is not None:
        return fields.get("conversation")
    return fields.get("messages")


def _parts(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Those of the HF form, in a row of any shape."""
    conversation = _hf_conversation(fields)
    for turn in conversation if isinstance(conversation, list) else ():
        if isinstance(turn, dict) and isinstance(content := turn.get("content"), list):
            for part in content:
                if isinstance(part, dict):
                    yield part


def _video_parts(fields: dict[str, Any]) -> list[dict[str, Any]]:
    return [part for part in _parts(fields) if _kind(part) in _VIDEO_PART_TYPES]


def _part_path(part: dict[str, Any]) -> Any:
    return next(filter(None, map(part.get, _PATH_KEYS)), None)


def _hf_turn(turn: dict[str, Any], as_written: bool) -> Turn:
    role, content = _role(turn.get("role")), _required(turn, "content")
    texts: list[str] = []
    clip_at = None
    for part in _objects(content, "content") if isinstance(content, list) else [{"text": content}]:
        if (kind := _kind(part)) == "text":
            texts.append(_text(_required(part, "text")))
        elif kind not in _VIDEO_PART_TYPES:
            raise RowError(f"a content part has the type {kind!r}; only text and video parts can be shown")
        elif clip_at is None:
            clip_at = len(texts) if as_written else 0
    unmarked = texts if role == "assistant" else [_without_markers(text) for text in texts]
    joiner, first = "" if as_written else "\n", clip_at or 0
    before, after = (joiner.join(filter(None, side)) for side in (unmarked[:first], unmarked[first:]))
    place = _CLIPS_PLACE if clip_at is not None or unmarked != texts else None
    return make_turn(role, before.lstrip(), place, after.rstrip() if before.strip() else after.strip())


def _sharegpt_turn(turn: dict[str, Any]) -> Turn:
    role, text = _role(turn.get("from")), _text(_required(turn, "value"))
    if role == "assistant":
        return make_turn(role, text)
    unmarked = _without_markers(text.replace("<video-sound>", ""))  # this form's own marker counts anywhere
    return make_turn(role, _CLIPS_PLACE if unmarked != text else None, unmarked.strip())


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RowError(f"`{name}` should be a list of objects")
    return value


def _required(item: dict[str, Any], key: str) -> Any:
    if key not in item:
        raise RowError(f"a turn or part lacks `{key}`; it has {', '.join(item) or 'nothing'}")
    return item[key]


def _kind(part: dict[str, Any]) -> str:
    return str(part.get("type") or ("video" if part.get("video") else "text")).strip().lower()


def _role(name: Any) -> str:
    role = _ROLES.get(str(name).strip().lower())
    if role is None:
        raise RowError(f"a turn has the role {name!r}; the known ones are {', '.join(_ROLES)}")
    return role


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise RowError(f"a turn's text should be a string, not a {type(value).__name__}")
    is_empty_cell = value is None or (isinstance(value, float) and math.isnan(value))  # as pandas writes one
    return "" if is_empty_cell else str(value)


def _without_markers(text: str) -> str:
    """Trainers mark a clip's place by a tag such as <video>. Within a sentence, though, a tag is just text."""
    if "<" not in text:
        return text
    text = _AT_THE_START.sub("", _OWN_LINE.sub("", text))
    return _SERIES.sub(lambda series: "" if series.end() == len(text) else series[0], text)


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
            prompt.append(make_turn(turn.role, _without_markers(turn.content())))
    return tuple(prompt)
