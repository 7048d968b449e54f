"""The media that a row names, by its keys or its content parts, with their paths as in the file."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple
from urllib.parse import unquote

from avlm.data.media_settings import TRIM_KEYS, setting_of, settings_in, trim_settings, with_settings
from avlm.data.written import Fields, content_parts, is_blank, part_kind
from avlm.errors import RowError, count
from avlm.media.paths import Kind, Media, MediaRef, is_still, is_url

CLIP_KEYS = ("video-sound", "video")
_ROW_KEYS: dict[str, Kind] = {"video-sound": "video", "video": "video", "videos": "video"}
_ROW_KEYS |= {"image": "image", "images": "image", "audio": "sound", "audios": "sound"}
PATH_KEYS: dict[Kind, tuple[str, ...]] = {
    "video": ("path", "video", "video-sound", "url", "video_url"),
    "image": ("path", "image", "url", "image_url"),
    "sound": ("path", "audio", "url", "audio_url", "input_audio"),
}
_FILE_URL = re.compile(r"file:(?://(?:localhost(?=/))?|(?=/))", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[\w.+-]*/?[\w.+-]*[;,]", re.IGNORECASE)
_LONGEST_PATH = 4096
_MOST_COMPARED = 256  # of more known paths, only an exact repeat counts, as each is compared with each


class RowMedia(NamedTuple):
    """A row's media. Those of one kind are in their order, and the markers decide the rest."""

    media: Media
    keys: tuple[str, ...] = ()  # of the row, which gave a path or a setting
    counts_markers: bool = False  # else any marker is the one medium's, however many there are


def plain_clip(fields: Fields, trim: bool) -> str | None:
    """The path, if it is plain at a glance that the row shows one whole video. Most rows do."""
    if not _says_no_more(tuple(fields), trim):
        return None
    path, has_part = fields.get("video-sound") or fields.get("video"), False
    for part in content_parts(fields):
        if (name := part.get("type")) != "text":
            if name != "video" or has_part or len(part) != 2:
                return None
            has_part, own = True, part.get("path") or part.get("video")
            if not isinstance(own, str):
                return None
            path = path or own
    return path if isinstance(path, str) and ":" not in path and len(path) <= _LONGEST_PATH else None


@lru_cache(maxsize=256)
def _says_no_more(keys: tuple[str, ...], trim: bool) -> bool:
    others = (key for key in keys if key not in CLIP_KEYS)
    return not any(key in _ROW_KEYS or setting_of(key) or (trim and key in TRIM_KEYS) for key in others)


def read_media(fields: Fields, trim: bool) -> RowMedia:
    named = [(_part_medium(kind, part), part) for part in content_parts(fields) if (kind := part_kind(part))]
    keys: dict[Kind, str] = {}  # a second key of a kind may only repeat the first
    for key, kind in _ROW_KEYS.items():
        if fields.get(key) and kind not in keys and _adds_paths(key, fields[key], [medium for medium, _ in named]):
            named, keys[kind] = _paired(named, key, _listed(key, fields[key])), key
    shared = {kind: settings_in(fields, kind) for kind in {medium.kind for medium, _ in named}}
    media = []
    for medium, part in named:
        if not medium.path:
            raise RowError(f"the row has a part for its {medium.kind} but gives no path")
        stretch = trim_settings(fields) if trim and medium.kind != "image" else []
        media.append(with_settings(medium, settings_in(part, medium.kind) + shared[medium.kind] + stretch))
    used = (*keys.values(), *(setting.key for settings in shared.values() for setting in settings))
    is_one = len(named) == 1 and (bool(named[0][1]) or keys.get("video") in CLIP_KEYS)
    return RowMedia(tuple(media), used, counts_markers=bool(named) and not is_one)


def first_named(fields: Fields) -> MediaRef | None:
    """As much as can be told of a row whose media can't be read."""
    values = [(_ROW_KEYS[key], fields.get(key)) for key in CLIP_KEYS]
    parts = ((kind, part) for part in content_parts(fields) if (kind := part_kind(part)))
    values += [(kind, part.get(key)) for kind, part in parts for key in PATH_KEYS[kind]]
    values += [(kind, fields.get(key)) for key, kind in _ROW_KEYS.items()]
    found = (MediaRef(_local(path), kind) for kind, value in values for path in _paths_in(value))
    return next((medium for medium in found if medium.path and not _is_inline(medium.path)), None)


def paths_of(*media: MediaRef) -> set[str]:
    return {path for medium in media for path in medium.frames or (medium.path,) if path}


def names_only(known: set[str], value: Any) -> bool:
    """Whether every path in the value is a known one, from whatever folder it starts."""
    if isinstance(value, str) and value in known:
        return True
    items = value if isinstance(value, list) else [value]
    paths = {_local(text) for item in items for text in texts_in(_unwrapped(item))}
    if isinstance(value, list | dict) and not paths:  # samples or pixels
        return False
    if not (others := paths - known) or len(known) > _MOST_COMPARED:
        return not others
    wholes = [f"/{PurePath(path)}" for path in known]
    tails = (f"/{PurePath(path)}" for path in others)
    return all(any(whole.endswith(tail) or tail.endswith(whole) for whole in wholes) for tail in tails)


def texts_in(value: Any) -> Iterator[str]:
    """The strings in a value, at any depth."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif isinstance(value, str) and value.strip():
        yield value


def _part_medium(kind: Kind, part: Fields) -> MediaRef:
    value = next((part[key] for key in PATH_KEYS[kind] if key in part and not is_blank(part[key])), None)
    return MediaRef("", kind) if value is None else _medium(kind, value, f"the {kind} part")


def _adds_paths(key: str, value: Any, named: list[MediaRef]) -> bool:
    """Beside the clip, a key may hold a count or a flag, or repeat the clip as `audio` often does."""
    if key in CLIP_KEYS:
        return not is_blank(value)
    lacks_path = any(medium.kind == _ROW_KEYS[key] and not medium.path for medium in named)
    return not isinstance(value, int | float) and (lacks_path or not names_only(paths_of(*named), value))


def _listed(key: str, value: Any) -> list[MediaRef]:
    """A list holds several media, but stills under `video` are one clip's frames."""
    kind, where = _ROW_KEYS[key], f"`{key}`"
    items = [item for item in (value if isinstance(value, list) else [value]) if not is_blank(_unwrapped(item))]
    if key in CLIP_KEYS and isinstance(value, list):
        stills = [isinstance(path := _unwrapped(item), str) and is_still(path) for item in items]
        if all(stills):
            items = [value]
        elif any(stills):
            raise RowError(f"{where} mixes stills and videos; give one clip's frames, or several clips as `videos`")
    return [_medium(kind, item, where) for item in items]


def _paired(named: list[tuple[MediaRef, Fields]], key: str, listed: list[MediaRef]) -> list[tuple[MediaRef, Fields]]:
    """A key gives the paths of the parts of its kind, in order. Without such parts, it adds its media."""
    kind = _ROW_KEYS[key]
    theirs = [medium for medium, _ in named if medium.kind == kind]
    if not theirs:
        return named + [(medium, {}) for medium in listed]
    if all(medium.path for medium in theirs) and set(listed) <= set(theirs):
        return named
    if len(theirs) != len(listed):
        found = f"{count(len(listed), kind)}, but its turns have {count(len(theirs), f'{kind} part')}"
        raise RowError(f"the row's `{key}` names {found}; name each file once")
    for own, given in zip(theirs, listed, strict=True):
        if own.path and not names_only(paths_of(given), list(paths_of(own))):
            raise RowError(f"the row's `{key}` has {given.path} where its {kind} part has {own.path}; keep one")
    paths = iter(listed)
    return [(next(paths) if medium.kind == kind else medium, part) for medium, part in named]


def _medium(kind: Kind, value: Any, where: str) -> MediaRef:
    if kind == "video" and isinstance(value, list) and value:
        frames = tuple(_path(frame, where) for frame in value)
        return MediaRef(frames[0], frames=frames)
    return MediaRef(_path(value, where), kind)


def _path(value: Any, where: str) -> str:
    if value and isinstance(value, str) and ":" not in value and len(value) <= _LONGEST_PATH:
        return value
    path = _unwrapped(value)
    if isinstance(path, dict):
        held = ", ".join(f"`{key}`" for key in path)
        raise RowError(f"{where} holds {held}, and only a file's path can be taken; give the path alone")
    if not isinstance(path, str) or not (path := _local(path)):
        raise RowError(f"{where} should give a file's path, not {path!r:.40}")
    if _is_inline(path):
        raise RowError(f"{where} holds a data URL or the data itself, and only files are opened; save it as a file")
    if is_url(path):
        raise RowError(f"{path}: a URL, and only local files are opened; download it first")
    return path


def _unwrapped(value: Any) -> Any:
    """OpenAI's parts hold a path as `url`, and the datasets library's columns as `path`."""
    if not isinstance(value, dict):
        return value
    given = {key: item for key, item in value.items() if not is_blank(item) and (key, item) != ("detail", "auto")}
    return next(iter(given.values())) if given.keys() in ({"url"}, {"path"}) else given


def _paths_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value if isinstance(value, list) else (value.get("url"), value.get("path")):
            yield from _paths_in(item)


def _local(path: str) -> str:
    return unquote(path[scheme.end() :]) if (scheme := _FILE_URL.match(path)) else path


def _is_inline(path: str) -> bool:
    return len(path) > _LONGEST_PATH or _DATA_URL.match(path) is not None
