"""Tells whether a conversation's `start_time` and `end_time` may be a stretch, though by default they are labels."""

from typing import Any

from avlm.config.parts import Data
from avlm.data.times import seconds
from avlm.errors import RowError
from avlm.media.paths import Media, MediaRef
from avlm.media.stretch import Stretch

_Written = tuple[Any, Any]


class LabelTimes:
    """A clip that is already cut has one pair of times, which refer to the match. A match has many, all within it."""

    def __init__(self) -> None:
        self._first: dict[Media, _Written] = {}
        self._others: dict[Media, set[_Written]] = {}

    def see(self, fields: dict[str, Any], media: Media) -> None:
        times = fields.get("start_time"), fields.get("end_time")
        is_plain = not isinstance(times[0], list | dict) and not isinstance(times[1], list | dict)
        if times != (None, None) and is_plain and self._first.setdefault(media, times) != times:
            self._others.setdefault(media, {self._first[media]}).add(times)

    def require_labels(self, data: Data) -> None:
        for media, written in self._others.items():
            stretches = sorted(set(filter(None, map(_stretch, written))), key=lambda stretch: stretch.must_pass)
            if len(stretches) < 2:
                continue
            from avlm.media.containers import length_of  # most files never get here, and need no decoder

            for path in (medium.path for medium in media if not medium.is_stretch):
                if stretches[1].must_pass < (length_of(path) or 0):
                    data.refuse_new_run(
                        f"the rows about {path} have different times that lie within it, such as {stretches[0]} and "
                        f"{stretches[1]}. Set trim: true to show each row its stretch, or trim: false to show it all"
                    )
                    return
        self._others.clear()  # a sweep's cells share their rows, and need not open these clips again


def _stretch(written: _Written) -> Stretch | None:
    try:
        start, end = map(seconds, written)
        return None if start is end is None else Stretch.of(MediaRef("", start=start, end=end))
    except RowError:
        return None
