"""What only a whole file shows: columns that don't reach the model and perhaps should, and unused settings."""

import re
from functools import lru_cache
from typing import Any

from avlm.console import warn
from avlm.data.flat.cells import is_blank, names_media
from avlm.data.flat.headers import TIMES, Roles, matching, plain
from avlm.data.flat.normaliser import Normalised, Normaliser
from avlm.data.times import seconds_if_a_time
from avlm.errors import RefusedError
from avlm.media.paths import Media

_WHOSE = r"(clip|point|rally|play|event|segment|time|timestamp|t)?"
_UNIT = r"(time|timestamp|timecode|tc|at|point)?(s|secs?|seconds|ms|min|frame)?"
_LIKE = {
    "start_time": re.compile(rf"{_WHOSE}(start|begin|from|in){_UNIT}|time(stamp|code)?|position"),
    "end_time": re.compile(rf"{_WHOSE}(end|stop|finish|to|out|until){_UNIT}|(duration|length){_UNIT}"),
}
_FOR_THE_MODEL = re.compile(r"(pre|post|user)?prompt|instructions?|hint|subtitles?")
_ORIGIN = re.compile(r"source|src|orig|raw|full|parent|match|thumb|preview|poster|url|link|id\Z")
_LETTER = re.compile(r"\(?[A-E]\)?")
_WHOLE_MINUTE = re.compile(r"\d+:\d\d:00(\sAM)?")
_ROWS_SAMPLED = 100  # for columns that look as if they were meant for the model


class Audit:
    """Sees each flat row once, as the file is read."""

    def __init__(self, normaliser: Normaliser) -> None:
        self._data, self._rows = normaliser.data, 0
        self._unshown: dict[str, str] = {}  # the mend, by header
        self._missing = [name for names in normaliser.named.values() for name in names]
        self._first_times: dict[Media, tuple[float, ...]] = {}
        self._warning: str | None = None
        self._first_half_stretch: int | None = None  # its line
        self._first_bare_letter: int | None = None
        self._whole_minutes: set[bool] = set()  # for each time, whether it is written h:mm:00

    def see(self, line: int, record: dict[str, Any], roles: Roles, flat: Normalised, media: Media) -> None:
        self._rows += 1
        if self._rows <= _ROWS_SAMPLED:
            self._note_unshown(record, roles, media)
        if self._missing:
            self._missing = [name for name in self._missing if not matching(name, list(record))]
        is_taken_for_open = flat.fields["evaluation_type"] == "open_ended" and "evaluation_type" not in roles.headers
        if is_taken_for_open and _has_letter_for_answer(record, roles):
            self._first_bare_letter = self._first_bare_letter or line
        if False not in self._whole_minutes and any(medium.is_stretch for medium in media):
            times = (record[header] for role in TIMES for header in roles.headers.get(role, ()))
            self._whole_minutes.update(bool(_WHOLE_MINUTE.fullmatch(str(time))) for time in times if not is_blank(time))
        if media and self._data.trim is not False and "video_start" not in roles.headers:
            self._require_times_used(record, roles, media)
            if not flat.problem and ("start_time" in flat.fields) != ("end_time" in flat.fields):
                self._first_half_stretch = self._first_half_stretch or line

    def finish(self) -> None:
        data = self._data
        if not self._rows:
            for key in ("columns", "answer_format"):
                if data.is_set(key):
                    warn(f"{data.cite(key)} has no effect: {data.data_path} has no flat row with a question")
        elif self._missing:
            raise RefusedError(f"{data.data_path} has no column `{self._missing[0]}`; check {data.cite('columns')}")
        for header, mend in self._unshown.items():
            warn(
                f"{data.data_path}: the column `{header}` is kept, but not given to the model. If it should be, {mend}"
            )
        if self._warning:
            warn(f"{data.data_path}: {self._warning}")
        if self._first_half_stretch:
            where = f"{data.data_path}, line {self._first_half_stretch}"
            warn(f"{where}: a row with only one of its two times is shown from its clip's start, or to its end")
        if self._first_bare_letter:
            warn(
                f"{data.data_path}, line {self._first_bare_letter}: the answer is a letter, but no options were found, "
                'so the row is open-ended. If columns hold them, set columns: "options=HEADER|HEADER"',
                affects_scores=True,
            )
        if self._whole_minutes == {True}:
            warn(
                f"{data.data_path}: every time is a whole minute. A spreadsheet takes a typed 1:30 for 1:30:00; "
                "if you meant minutes and seconds, type 0:01:30",
                affects_scores=True,
            )

    def _note_unshown(self, record: dict[str, Any], roles: Roles, media: Media) -> None:
        for header in roles.others:
            cell = record[header]
            if _FOR_THE_MODEL.fullmatch(plain(header)) and not is_blank(cell):
                self._unshown[header] = f'write it into the question, or set columns: "system={header}"'
            elif media and _is_another_medium(header, cell, media):
                self._unshown[header] = "name it under `columns` as a video, image or audio, with several joined by |"

    def _require_times_used(self, record: dict[str, Any], roles: Roles, media: Media) -> None:
        """Beside a clip that is already cut, `start` and `end` are notes. Beside a whole match, they are not."""
        unused, times = {}, []
        for role, header in _like_times(roles.others):
            is_open = role not in roles.headers and role not in unused
            if is_open and (time := seconds_if_a_time(record[header])) is not None:
                unused[role] = header
                times.append(time)
        if not unused:
            return
        has_one = "start_time" in roles.headers or "end_time" in roles.headers
        if not has_one and "start_time" not in unused:
            return
        differs = self._first_times.setdefault(media, tuple(times)) != tuple(times)
        if has_one or (differs and len(unused) == 2):
            raise RefusedError(_not_trimmed(unused))
        if self._warning is None and (differs or len(unused) == 2):
            self._warning = _not_trimmed(unused)


def _has_letter_for_answer(record: dict[str, Any], roles: Roles) -> bool:
    return any(_LETTER.fullmatch(str(record[header])) for header in roles.headers.get("answer", ()))


def _is_another_medium(header: str, cell: Any, media: Media) -> bool:
    is_shown = any(medium.path.endswith(str(cell)) for medium in media)
    return names_media(cell) and not is_shown and not _ORIGIN.search(plain(header))


def _not_trimmed(unused: dict[str, str]) -> str:
    columns = ",".join(f"{role}={header}" for role, header in unused.items())
    return (
        f"the times in `{'` and `'.join(unused.values())}` don't trim the clip. If they are seconds or h:mm:ss into "
        f'it, set columns: "{columns}". If the clips are already cut, set trim: false'
    )


@lru_cache(maxsize=256)
def _like_times(headers: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(role, header) for role, like in _LIKE.items() for header in headers if like.fullmatch(plain(header))]
