"""A row's turns as they are written: in the HF form (`role`, `content`) or the ShareGPT form (`from`, `value`)."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from avlm.errors import RowError
from avlm.media.paths import Kind

Fields = dict[str, Any]
CONVERSATION_KEYS = ("conversation", "conversations", "messages")
_TEXT_TYPES = ("text", "input_text", "output_text")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("video", "video-sound", "video_sound", "video_url"), "video"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "sound"),
}
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant"}
_ROLES |= {"system": "system", "developer": "system"}


class WrittenTurn(NamedTuple):
    """A turn whose texts still hold their markers, and whose media parts are known only by kind."""

    role: str
    parts: list[tuple[Kind | None, str]]  # a medium's kind and no text, or no kind and a text
    is_sharegpt: bool = False


def written_turns(fields: Fields) -> list[WrittenTurn]:
    key = _asked_key(fields)
    return [read_turn(turn, _is_sharegpt(turn, key)) for turn in raw_turns(fields)]


def prompt_length(turns: list[WrittenTurn]) -> int:
    """How many of the turns make the prompt: those up to the user's last."""
    return max((place + 1 for place, turn in enumerate(turns) if turn.role == "user"), default=0)


def raw_turns(fields: Fields) -> list[Fields]:
    key = _asked_key(fields)
    if fields.get(key) is None:
        raise RowError("the row has neither `conversation` nor `conversations`")
    return _objects(fields[key], key)


def read_turn(turn: Fields, is_sharegpt: bool) -> WrittenTurn:
    if is_sharegpt:
        return WrittenTurn(_role(turn.get("from")), [(None, _text(_required(turn, "value")))], is_sharegpt=True)
    role, content = _role(turn.get("role")), _required(turn, "content")
    parts = _objects(content, "content") if isinstance(content, list) else [{"text": content}]
    return WrittenTurn(role, [_read_part(part) for part in parts])


def content_parts(fields: Fields) -> Iterator[Fields]:
    """Those of all turns, in a row of any shape."""
    key = _asked_key(fields)
    turns = fields.get(key)
    for turn in turns if isinstance(turns, list) else ():
        if isinstance(turn, dict) and isinstance(content := turn.get("content"), list) and not _is_sharegpt(turn, key):
            for part in content:
                if isinstance(part, dict):
                    yield part


def part_type(part: Fields) -> str:
    if given := part.get("type"):
        return str(given).strip().lower()
    if part.get("video") or part.get("text") is None:
        return next((name for name in _KINDS if part.get(name)), "text")
    return "text"


def part_kind(part: Fields) -> Kind | None:
    """None unless the part is a medium."""
    return _KINDS.get(part_type(part))


def is_blank(value: Any) -> bool:
    """A row that went through a table has every other row's keys too, as nulls or pandas' NaN."""
    return value in (None, "", [], {}) or (isinstance(value, float) and math.isnan(value))


def _asked_key(fields: Fields) -> str:
    if fields.get("conversation") is not None:
        return "conversation"
    return "messages" if fields.get("conversations") is None else "conversations"


def _is_sharegpt(turn: Fields, key: str) -> bool:
    """Either form occurs under any key. The key decides for a turn that has both or neither."""
    if key == "conversations":
        return bool(turn.get("from")) or not turn.get("role")
    return not turn.get("role") and bool(turn.get("from"))


def _read_part(part: Fields) -> tuple[Kind | None, str]:
    name = part_type(part)
    if name in _TEXT_TYPES:
        return None, _text(_required(part, "text"))
    if name not in _KINDS:
        raise RowError(f"a content part has the type {name!r}; only text, video, image and audio parts can be shown")
    return _KINDS[name], ""


def _objects(value: Any, name: str) -> list[Fields]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RowError(f"`{name}` should be a list of objects")
    return value


def _required(item: Fields, key: str) -> Any:
    if key not in item:
        raise RowError(f"a turn or part lacks `{key}`; it has {', '.join(item) or 'nothing'}")
    return item[key]


def _role(name: Any) -> str:
    role = _ROLES.get(str(name).strip().lower())
    if role is None:
        raise RowError(f"a turn has the role {name!r}; the known ones are {', '.join(_ROLES)}")
    return role


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise RowError(f"a turn's text should be a string, not a {type(value).__name__}")
    return "" if is_blank(value) else str(value)
