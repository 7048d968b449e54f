"""What a record says its row was about: a whole clip, a stretch of one, or several media."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from avlm.media.paths import Media, MediaRef

Footage = Hashable
Times = tuple[float | None, float | None]
_MEDIA: TypeAdapter[Media] = TypeAdapter(Media)


def read_media(value: Any) -> Media:
    """From a record's `media`. Another tool's records may use that key for something else."""
    try:
        return _MEDIA.validate_python(value) if value else ()
    except ValidationError:
        return ()


def has_stretch(media: Media) -> bool:
    return any(medium.is_stretch for medium in media)


def footage_of(clip: str | None, media: Media) -> Footage | None:
    """Equal for rows on the same pictures and sound, however those were sampled. A stretch is like a cut clip."""
    if not media or (clip and len(media) == 1 and not media[0].frames and not has_stretch(media)):
        return clip
    return tuple((medium.frames or medium.path, medium.start or 0, medium.end) for medium in media)


def describe_medium(medium: MediaRef) -> str:
    name = f"{medium.path} and {len(medium.frames) - 1:,} more" if len(medium.frames) > 1 else medium.path
    if not medium.is_stretch:
        return name
    return f"{name}, {_clock(medium.start or 0)} to {'the end' if medium.end is None else _clock(medium.end)}"


def short_name(medium: MediaRef) -> str:
    return describe_medium(medium._replace(path=Path(medium.path).name))


def _clock(time: float) -> str:
    minutes, milliseconds = divmod(round(1000 * time), 60_000)
    whole = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{whole}:{milliseconds / 1000:06.3f}".rstrip("0").removesuffix(".")
