"""Fields by which other tools shape a prompt. avlm doesn't apply them, so a row that relies on one must fail."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import PurePath
from typing import Any

from avlm.errors import RowError

# By a key's name. One of no kind counts as a medium if its value names a media file.
_KINDS = {
    "known": r"id|metadata|conversations?|messages|content|value",
    "medium": r"(video|video_sound|image|img|audio|sound|speech|frame)s?_?(\d|(file_?)?(path|file|name|dir|folder)s?)?"
    r"|(image|audio)_urls?",
    "text": r"sys(tem)?_?(prompt|message|msg|instructions?|text|content)?|(pre_|post_)?prompt|instructions?|hint"
    r"|context|subtitles?(_path|_file)?|history|tools|tool_calls",
    "options": r"(\w+_)?(options|choices|candidates)(_list)?|(option|choice|candidate)(_list)?|alternatives",
    "option": r"(option|choice)_?[a-z\d]|[a-e]|a\d",
    "stretch": r"(video|clip)_(start|end)(_time)?|(start|end)(_frame|_sec|_seconds|_ms)?",
    "setting": r"(video_)?(sample_|sampling_|target_)?(fps|frame_?rate)|(n|num|min|max|max_video)_?frames"
    r"|frames?_(indices|idx|ids)|(video_)?(min|max|total)_pixels|resized_(height|width)|use_audio_in_video"
    r"|include_audio|enable_thinking|(mm_processor|chat_template)_kwargs|max_(new_)?tokens",
    "origin": r"\w*(source|src|orig|raw|full|parent|match|thumb|preview|poster)\w*|\w+_(id|url)",
}
_UNLISTED = "options that its question doesn't list, and avlm doesn't add them; write them into the question"
_MENDS = {
    "medium": "a second medium, and only the clip can be shown",
    "text": "text that is not in its turns, and avlm doesn't add it; write it into a turn",
    "options": _UNLISTED,
    "option": _UNLISTED,
    "stretch": "a stretch of the clip, and avlm shows all of it; cut the clip",
    "setting": "a setting of its own, and avlm applies only the run's; remove it, and set it for the run",
}
_CLIP_NAME = re.compile(r"clips?(_?(path|file)s?)?|media|video_urls?", re.IGNORECASE)
_MEDIA_FILE = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi|m?ts|mpe?g|gif|jpe?g|png|webp|wav|mp3|flac)\Z", re.IGNORECASE)
_WORD = re.compile(r"\w+")
_LABEL = r"(?<!\w)(?:[a-z][).:\]、]|[a-z] -|\d[).](?!\d))"
_OWN_LABEL = re.compile(rf"\A\W*{_LABEL}")
_ITEM_START = re.compile(rf"^|{_LABEL}", re.MULTILINE)
_BETWEEN_OPTIONS = re.compile(r"""\n|['"],? ['"]""")  # a list that a CSV file turned into text


def require_no_hidden_clip(fields: dict[str, Any]) -> None:
    """For a row that names no clip as avlm reads it. Asked as text alone, it would get a guess for an answer."""
    for key, value in fields.items():
        kind = _kind_of(key)
        is_a_clips_key = kind == "medium" or _CLIP_NAME.fullmatch(key)
        if kind != "known" and any(is_a_clips_key or _MEDIA_FILE.search(text) for text in _texts(value)):
            raise RowError(f"the row has `{key}` but no clip; give the clip's path as `video`")


def require_all_used(fields: dict[str, Any], clip: str | None, prompt: str, where: str) -> None:
    """A field that only repeats the clip or the turns' text, `prompt`, loses nothing."""
    for key, value in fields.items():
        kind = _kind_of(key)
        if kind is None and any(map(_MEDIA_FILE.search, _texts(value))):
            kind = "medium"
        if kind in _MENDS and not _is_blank(value) and not _is_used(kind, value, clip, prompt):
            raise RowError(f"{where} has `{key}`: {_MENDS[kind]}. If it is only a note, move it into `metadata`")


def _is_used(kind: str, value: Any, clip: str | None, prompt: str) -> bool:
    if kind == "medium":
        return names_only(clip, value)
    if kind == "text":
        return all(_folded(text) in _folded(prompt) for text in _texts(value))
    if kind == "options":
        return _are_listed(_option_texts(value), prompt)
    return kind == "option" and _are_listed([str(value)], prompt)


@lru_cache(maxsize=1024)
def _kind_of(key: str) -> str | None:
    names = [re.sub(gap, "_", key.strip()).lower() for gap in (r"[-\s]", r"[-\s]|(?<=[a-z])(?=[A-Z])")]  # camelCase
    return next((kind for name in names for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)), None)


def _is_blank(value: Any) -> bool:
    return value in (None, "", [], {}) or (isinstance(value, float) and math.isnan(value))


def _texts(value: Any) -> Iterator[str]:
    """The strings in a value, at any depth."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str) and value.strip():
        yield value


def names_only(clip: str | None, value: Any) -> bool:
    """Whether every path in the value is the clip's, from whatever folder it starts. No clip is no medium at all."""
    if clip is None or clip == value:
        return True
    paths = list(_texts(value))
    if isinstance(value, list | dict) and not paths:  # samples or pixels
        return False
    shorter_first = (sorted([PurePath(clip).parts, PurePath(path).parts], key=len) for path in paths)
    return all(longer[len(longer) - len(shorter) :] == shorter for shorter, longer in shorter_first)


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def _option_texts(value: Any) -> list[str]:
    """From a list, an object by letter, or one text. A lone number only counts them."""
    if isinstance(value, str):
        return _BETWEEN_OPTIONS.split(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [str(item.get("text", item) if isinstance(item, dict) else item) for item in items if item is not None]


def _are_listed(options: list[str], prompt: str) -> bool:
    """In their order, each after a label or at a line's start. Within a sentence, the model can't tell its letter."""
    prompt = prompt.casefold()
    starts = (start.end() for start in _ITEM_START.finditer(prompt))  # each option goes on where the last was found
    for option in options:
        words = _WORD.findall(_OWN_LABEL.sub("", option.casefold()))
        following = ([word[0] for word in islice(_WORD.finditer(prompt, start), len(words))] for start in starts)
        if words and words not in following:
            return False
    return True
