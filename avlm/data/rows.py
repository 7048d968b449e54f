"""One eval row, in the HF form (`conversation`) or the legacy form (`conversations`)."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from avlm.errors import RowError
from avlm.media.paths import is_url

_VIDEO_PART_TYPES = ("video", "video-sound", "video_sound")
# In the legacy form. Within a sentence, <video> is just text.
_PLACEHOLDER = re.compile(r"<video-sound>|\A\s*<video>|<video>\s*\Z|(?<=\n)<video>\n")
_OTHER_MEDIA_KEYS = ("videos", "video_path", "video_sound", "clip", "image", "images", "audio", "audios")
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}


class Turn(NamedTuple):
    role: str
    text: str
    has_clip: bool = False  # the media goes before this turn's text


@dataclass(frozen=True)
class Row:
    index: int
    fields: dict[str, Any]  # as in the file
    turns: tuple[Turn, ...] = ()  # the prompt, ending with the question
    ground_truth: str = ""
    clip: Any = None  # its path, as in the file
    problem: str | None = None  # why the row can't be answered


def clip_path(fields: dict[str, Any]) -> Any:
    """The clip's path as the row has it, or None."""
    if path := fields.get("video-sound") or fields.get("video"):
        return path
    conversation = _hf_conversation(fields)
    for turn in conversation if isinstance(conversation, list) else ():
        content = turn.get("content") if isinstance(turn, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and _kind(part) in _VIDEO_PART_TYPES:
                return _part_path(part)
    return None


def parse_row(index: int, fields: dict[str, Any], legacy: bool) -> Row:
    """`legacy` keeps the last question alone and joins text parts by newlines, where training keeps all, unjoined."""
    ground_truth, clip = "", clip_path(fields)
    try:
        conversation = _hf_conversation(fields)
        turns = _legacy_turns(fields) if conversation is None else _hf_turns(conversation, "\n" if legacy else "")
        ground_truth = next((turn.text for turn in reversed(turns) if turn.role == "assistant"), "")
        for key in _OTHER_MEDIA_KEYS if clip is None else ():
            if fields.get(key):  # asked as text alone, the row would get a guess for an answer
                raise RowError(f"the row has `{key}` but no clip; give the clip's path as `video`")
        return Row(index, fields, _prompt(turns, clip, legacy), ground_truth, clip)
    except RowError as error:
        return Row(index, fields, ground_truth=ground_truth, clip=clip, problem=str(error))


def _prompt(turns: list[Turn], clip: Any, legacy: bool) -> tuple[Turn, ...]:
    questions = [place for place, turn in enumerate(turns) if turn.role == "user"]
    if not questions:
        raise RowError("the row has no user turn")
    if clip is None and any(turn.has_clip for turn in turns):
        raise RowError("the row refers to a clip but gives no path")
    if clip is not None and not isinstance(clip, str):
        raise RowError(f"the clip's path should be one string, not a {type(clip).__name__}")
    if clip is not None and is_url(clip):
        raise RowError(f"{clip}: a URL, and only local files are opened; download it first")
    last = questions[-1]
    if clip is None and not turns[last].text:
        raise RowError("the row has neither a clip nor a question")
    if legacy:
        return (turns[last]._replace(has_clip=clip is not None),)
    shown_at = next((place for place in questions if turns[place].has_clip), questions[0])
    kept = enumerate(turns[: last + 1])
    return tuple(Turn(role, text, clip is not None and place == shown_at) for place, (role, text, _) in kept)


def _hf_conversation(fields: dict[str, Any]) -> Any:
    if fields.get("conversation") is not None or fields.get("conversations") is not None:
        return fields.get("conversation")
    return fields.get("messages")


def _part_path(part: dict[str, Any]) -> Any:
    return part.get("path") or part.get("video") or part.get("video-sound")


def _hf_turns(conversation: Any, joiner: str) -> list[Turn]:
    turns, paths = [], set()
    for turn in _objects(conversation, "conversation"):
        content, texts, has_clip = _required(turn, "content"), [], False
        for part in _objects(content, "content") if isinstance(content, list) else [{"text": content}]:
            kind = _kind(part)
            if kind == "text":
                texts.append(_text(_required(part, "text")))
            elif kind in _VIDEO_PART_TYPES:
                has_clip = True
                paths.add(str(_part_path(part)))
            else:
                raise RowError(f"a content part has the type {kind!r}; only text and video parts can be shown")
        turns.append(Turn(_role(turn.get("role")), joiner.join(filter(None, texts)).strip(), has_clip))
    if len(paths) > 1:
        raise RowError("the row has several clips, and a question can be asked about only one")
    return turns


def _legacy_turns(fields: dict[str, Any]) -> list[Turn]:
    if fields.get("conversations") is None:
        raise RowError("the row has neither `conversation` nor `conversations`")
    turns = []
    for turn in _objects(fields["conversations"], "conversations"):
        role, text = _role(turn.get("from")), _text(_required(turn, "value"))
        if role == "assistant":
            turns.append(Turn(role, text))
        else:
            turns.append(Turn(role, _PLACEHOLDER.sub("", text).strip(), bool(_PLACEHOLDER.search(text))))
    return turns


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
    return "" if value is None else str(value)
