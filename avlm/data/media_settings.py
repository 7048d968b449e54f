"""What a row or a content part says of its own medium: a stretch, and which frames to take."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from avlm.data.times import seconds
from avlm.data.written import Fields, is_blank
from avlm.errors import RowError
from avlm.media.paths import Kind, MediaRef

_COUNT = "count"  # of frames, exactly. The other settings are named as MediaRef's fields
_SETTINGS: dict[str, tuple[Kind, str]] = {
    "video_start": ("video", "start"),
    "video_end": ("video", "end"),
    "audio_start": ("sound", "start"),
    "audio_end": ("sound", "end"),
    "sample_fps": ("video", "frame_rate"),
    **dict.fromkeys(("fps", "video_fps", "video_sample_fps", "sampling_fps", "target_fps"), ("video", "fps")),
    **dict.fromkeys(("max_frames", "max_video_frames", "video_max_frames", "max_num_frames"), ("video", "max_frames")),
    **dict.fromkeys(("nframes", "num_frames"), ("video", _COUNT)),
}
_BY_LETTERS = {key.replace("_", ""): setting for key, setting in _SETTINGS.items()}
_NO_GAPS = str.maketrans("", "", "_- ")
TRIM_KEYS = {"start_time": "start", "end_time": "end"}


class Setting(NamedTuple):
    """A value that a row gives, with the key that it has in the file."""

    name: str
    key: str
    value: Any


@lru_cache(maxsize=1024)
def setting_of(key: str) -> tuple[Kind, str] | None:
    """The kind of medium that a key is for, and the setting's name. Case and gaps don't matter."""
    return _BY_LETTERS.get(key.translate(_NO_GAPS).lower())


def settings_in(item: Fields, kind: Kind) -> list[Setting]:
    return [
        Setting(found[1], key, value)
        for key, value in item.items()
        if (found := setting_of(key)) and found[0] == kind and not is_blank(value)
    ]


def trim_settings(fields: Fields) -> list[Setting]:
    return [Setting(name, key, fields[key]) for key, name in TRIM_KEYS.items() if fields.get(key) is not None]


def with_settings(medium: MediaRef, settings: list[Setting]) -> MediaRef:
    """Neither the row nor its part wins: two values for one setting fail the row."""
    if not settings:
        return medium
    values: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for name, key, written in settings:
        if (value := _read(name, key, written)) is None:
            continue
        if values.setdefault(name, value) != value:
            raise RowError(f"`{keys[name]}` is {values[name]} and `{key}` is {value} for one {medium.kind}; remove one")
        keys.setdefault(name, key)
    start, end = values.get("start", 0), values.get("end", math.inf)
    if end <= start:
        raise RowError(f"the stretch ends at {end} s (`{keys['end']}`), which is not after its start at {start} s")
    values["start"] = start or None  # so that it is one group with the rows that give no start
    if exact := values.pop(_COUNT, None):
        if "fps" in values or values.get("max_frames", exact) < exact:
            other = keys.get("fps") or keys["max_frames"]
            problem = f"`{keys[_COUNT]}` asks for {exact} frames and `{other}` for another number"
            raise RowError(f"{problem}; remove one, or move both into `metadata` if they describe the file")
        values.update(fps=0.0, max_frames=exact)
    return medium._replace(**values)


def _read(name: str, key: str, value: Any) -> float | None:
    if name in ("start", "end"):
        try:
            return seconds(value)
        except RowError as error:
            raise RowError(f"`{key}`: {error}") from None
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    is_count = name in ("max_frames", _COUNT)
    if not 0 < number < 1e9 or (is_count and not number.is_integer()):
        raise RowError(f"`{key}` is {value!r:.40}, and should be a {'whole ' if is_count else ''}number above 0")
    return int(number) if is_count else number
