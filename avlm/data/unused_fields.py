"""Other tools' fields beside the turns. System text is taken, and a row that relies on one not applied must fail."""

import re
from functools import lru_cache
from itertools import islice
from typing import Any

from avlm.data.media_settings import setting_of
from avlm.data.row_media import PATH_KEYS, RowMedia, names_only, paths_of, texts_in
from avlm.data.turns import unmarked_turn
from avlm.data.written import (
    CONVERSATION_KEYS,
    Fields,
    WrittenTurn,
    content_parts,
    is_blank,
    part_kind,
    part_type,
    prompt_length,
    raw_turns,
    written_turns,
)
from avlm.errors import RowError

# By a key's name. One of no kind counts as a medium if its value names a media file.
_KINDS = {
    "known": r"id|metadata|conversations?|messages|content|value",
    "medium": r"(video|video_sound|image|img|audio|sound|speech|frame)s?_?(\d|(file_?)?(path|file|name|dir|folder)s?)?"
    r"|(image|audio)_urls?",
    "system": r"sys(tem)?_?(prompt|message|msg|instructions?|text|content)?",
    "text": r"(pre_|post_)?prompt|instructions?|hint|context|subtitles?(_path|_file)?|history|tools|tool_calls",
    "options": r"(\w+_)?(options|choices|candidates)(_list)?|(option|choice|candidate)(_list)?|alternatives",
    "option": r"(option|choice)_?[a-z\d]|[a-e]|a\d",
    "stretch": r"(video|clip)_(start|end)(_time)?|audio_(start|end)|(start|end)(_frame|_sec|_seconds|_ms)?",
    "setting": r"(video_)?(sample_|sampling_|target_)?(fps|frame_?rate)|(n|num)_?frames|video_maxlen|frames_upbound"
    r"|(video_|fps_)?(min|max)_?(num_?|video_?)?frames(_num)?"
    r"|frames?_(indices|idx|ids)|(video_)?(min|max|total)_pixels|resized_(height|width)|use_audio_in_video"
    r"|include_audio|enable_thinking|(mm_processor|chat_template)_kwargs|max_(new_)?tokens",
    "origin": r"\w*(source|src|orig|raw|full|parent|match|thumb|preview|poster)\w*|\w+_(id|url)",
}
_UNLISTED = "options that its question doesn't list, and avlm doesn't add them; write them into the question"
_MENDS = {
    "medium": "a medium that would not be shown; list all of a kind under one key of the row: `videos`, `images` or "
    "`audios`",
    "system": "system text that is not in its system turn; keep one of the two",
    "text": "text that is not in its turns, and avlm doesn't add it; write it into a turn",
    "options": _UNLISTED,
    "option": _UNLISTED,
    "stretch": "a stretch that avlm doesn't apply; give the row's video a `video_start` and `video_end`, in seconds",
    "setting": "a setting that avlm doesn't apply, as it takes only a video's `fps`, `nframes` and `max_frames` from a "
    "row; remove it",
}
_CLIP_NAME = re.compile(r"clips?(_?(path|file)s?)?|media|video_urls?", re.IGNORECASE)
_MEDIA_FILE = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi|m?ts|mpe?g|gif|jpe?g|png|webp|wav|mp3|flac)\Z", re.IGNORECASE)
_WORD = re.compile(r"\w+")
_LABEL = r"(?<!\w)(?:[a-z][).:\]、]|[a-z] -|\d[).](?!\d))"
_OWN_LABEL = re.compile(rf"\A\W*{_LABEL}")
_ITEM_START = re.compile(rf"^|{_LABEL}", re.MULTILINE)
_BETWEEN_OPTIONS = re.compile(r"""\n|['"],? ['"]""")  # a list that a CSV file turned into text


def system_text(fields: Fields, turns: list[WrittenTurn]) -> str | None:
    """The row's own, unless its turns hold it already or have a system turn."""
    given = (value for key, value in fields.items() if _kind_of(key) == "system" and isinstance(value, str))
    text = next(filter(str.strip, given), None)
    if text is None or any(turn.role == "system" for turn in turns):
        return None
    prompt = "\n".join(unmarked_turn(turn, as_written=True).content() for turn in turns[: prompt_length(turns)])
    return None if _folded(text) in _folded(prompt) else text


def require_no_hidden_clip(fields: Fields) -> None:
    """For a row that names no clip as avlm reads it. Asked as text alone, it would get a guess for an answer."""
    for key, value in fields.items():
        kind = _kind_of(key)
        is_a_clips_key = kind == "medium" or _CLIP_NAME.fullmatch(key)
        if kind != "known" and any(is_a_clips_key or _MEDIA_FILE.search(text) for text in texts_in(value)):
            raise RowError(f"the row has `{key}` but no clip; give the clip's path as `video`")


def require_nothing_dropped(fields: Fields, named: RowMedia | None, prompt: str) -> None:
    """A field that only repeats the media or the turns' text, `prompt`, loses nothing. `text_only` names no media."""
    paths = paths_of(*named.media) if named else set()
    forms = {key: {key: fields[key]} for key in CONVERSATION_KEYS if fields.get(key)}
    # A row may hold its conversation in several forms, if they say the same.
    if len(forms) > 1 and len({_said(form) for form in forms.values()}) > 1:
        raise RowError(f"the row's `{'` and `'.join(forms)}` differ, and only one can be asked; remove the other")
    for place, form in enumerate(forms.values()):
        for part in content_parts(form):
            _require_part_used(part, paths if named else None, is_asked=place == 0)
    applied = set(named.keys if named else filter(setting_of, fields))
    _require_all_used({key: fields[key] for key in fields if key not in applied}, paths, prompt, "the row")
    for turn in raw_turns(fields):
        _require_all_used(turn, paths, prompt, "a turn")


def _said(fields: Fields) -> tuple[tuple[str, str], ...]:
    return tuple((turn.role, unmarked_turn(turn, as_written=True).content().strip()) for turn in written_turns(fields))


def _require_part_used(part: Fields, paths: set[str] | None, is_asked: bool) -> None:
    kind = part_kind(part)
    for key, value in part.items():
        if key == "type" or is_blank(value) or (key, value) == ("detail", "auto") or (key == "text" and not kind):
            continue
        if kind and key in PATH_KEYS[kind]:
            if paths is not None and not names_only(paths, value):
                raise RowError(f"the {kind} part's `{key}` is not the file that the row names elsewhere; keep one")
        elif not (is_asked and (setting := setting_of(key)) and setting[0] == kind):
            raise RowError(f"the {part_type(part)} part has `{key}`, which avlm doesn't apply; remove it from the row")


def _require_all_used(fields: Fields, paths: set[str], prompt: str, where: str) -> None:
    for key, value in fields.items():
        kind = _kind_of(key)
        if kind is None and any(map(_MEDIA_FILE.search, texts_in(value))):
            kind = "medium"
        if kind in _MENDS and not is_blank(value) and not _is_used(kind, value, paths, prompt):
            raise RowError(f"{where} has `{key}`: {_MENDS[kind]}. If it is only a note, move it into `metadata`")


def _is_used(kind: str, value: Any, paths: set[str], prompt: str) -> bool:
    if kind == "medium":
        return not paths or names_only(paths, value)
    if kind in ("system", "text"):
        return all(_folded(text) in _folded(prompt) for text in texts_in(value))
    if kind == "options":
        return _are_listed(_option_texts(value), prompt)
    return kind == "option" and _are_listed([str(value)], prompt)


@lru_cache(maxsize=1024)
def _kind_of(key: str) -> str | None:
    names = [re.sub(gap, "_", key.strip()).lower() for gap in (r"[-\s]", r"[-\s]|(?<=[a-z])(?=[A-Z])")]  # camelCase
    return next((kind for name in names for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)), None)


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
