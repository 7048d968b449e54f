"""What format 1 read of a row: one clip's path, and nothing else beside the turns."""

from typing import Any

from avlm.data.turns import Turn
from avlm.data.written import Fields, content_parts, part_type
from avlm.errors import RowError
from avlm.media.paths import is_url

_VIDEO_TYPES = ("video", "video-sound", "video_sound")
# The only keys that failed a row without a clip.
_MEDIA_KEYS = ("videos", "video_path", "video_sound", "clip", "image", "images", "audio", "audios")


def clip_path(fields: Fields) -> str | None:
    path = _named_clip(fields)
    return path if isinstance(path, str) and not is_url(path) else None


def require_was_asked(fields: Fields, question: Turn) -> None:
    parts = list(content_parts(fields))
    paths = {str(_part_path(part)) for part in parts if part_type(part) in _VIDEO_TYPES}
    was_read = len(paths) < 2 and all(part_type(part) in ("text", *_VIDEO_TYPES) for part in parts)
    is_text_alone = _named_clip(fields) is None and not question.has_clip and not any(map(fields.get, _MEDIA_KEYS))
    if not was_read or not (clip_path(fields) or (is_text_alone and question.content())):
        raise RowError("this run began before avlm could read the row's media; run without resume to ask it")


def _named_clip(fields: Fields) -> Any:
    in_parts = (_part_path(part) for part in content_parts(fields) if part_type(part) in _VIDEO_TYPES)
    return fields.get("video-sound") or fields.get("video") or next(in_parts, None)


def _part_path(part: Fields) -> Any:
    return part.get("path") or part.get("video") or part.get("video-sound") or None
