"""Which of a file's columns plays which role in a flat row."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase
from typing import NamedTuple

from avlm.config.columns import LABELS, ROLES, TAKE_SEVERAL
from avlm.data.media_settings import setting_of

Named = Mapping[str, Sequence[str]]  # the `columns` setting: headers by role
MEDIA = ("video", "image", "audio")
TIMES = ("start_time", "end_time", "video_start", "video_end")

# These count only where no column has the role's own name. Like all names here, they are as `plain` leaves them.
_OTHER_NAMES = {
    "video": r"videos|videosound|video(path|file|filename)s?",
    "image": r"images|img|image(path|file|filename)s?",
    "audio": r"audios|audio(path|file|filename)s?",
    "question": r"questions|questiontext",
    "options": r"choices|candidates|answer(options|choices)",
    "answer": r"(correct|right)answer|groundtruth",
    "system": r"system(prompt|message)",
    "id": r"questionid",
    "nframes": r"numframes",
}
_OPTION = re.compile(r"(?P<word>option|choice|opt|answer|)(?P<mark>[a-z]|\d\d?)")
_MAX_GAP = 2  # after A and B, a column D is a mistake, and a column X is something else
# Other tools' settings for a row. They go on to `parse_row`, which applies them or fails the row.
_SETTING = re.compile(
    r"(video)?min(num)?frames|videomaxlen|framesupbound|frames?(indices|idx)|(video)?(min|max|total)pixels"
    r"|resized(height|width)|useaudioinvideo|includeaudio|enablethinking|max(new)?tokens"
)
_UNIT = re.compile(r"[(\[]\s*(s|secs?|seconds|(h+:)?m+:s+(\.\w+)?)\s*[)\]]")


class Roles(NamedTuple):
    """The roles of one set of headers."""

    headers: dict[str, tuple[str, ...]]  # by role
    settings: tuple[str, ...]
    others: tuple[str, ...]  # only kept
    clash: str | None  # why the headers can be read in two ways

    def of(self, header: str) -> set[str]:
        return {role for role, headers in self.headers.items() if header in headers}


@lru_cache(maxsize=4096)
def plain(header: str) -> str:
    """`Start time (s)`, `startTime` and `start_time` are one name."""
    return re.sub(r"[\W_]", "", _UNIT.sub("", unicodedata.normalize("NFKC", header).casefold()))


def matching(name: str, headers: Sequence[str]) -> list[str]:
    if name in headers:
        return [name]
    return [header for header in headers if plain(header) and plain(header) == plain(name)]


def find_roles(headers: Sequence[str], named: Named) -> Roles:
    found = {role: [header for name in names for header in matching(name, headers)] for role, names in named.items()}
    taken = {header for role, own in found.items() if role not in LABELS for header in own}
    free = {header: plain(header) for header in headers if header not in taken}
    clashes = []
    for role in ROLES:
        if role in named:
            continue
        own = [header for header, name in free.items() if name == role.replace("_", "")]
        if not own and role in _OTHER_NAMES:
            own = [header for header, name in free.items() if re.fullmatch(_OTHER_NAMES[role], name)]
        if len(own) > 1:
            clashes.append(twice(role, own))
        elif role in MEDIA:
            numbered = (header for header, name in free.items() if name[:-1] == role and name[-1].isdecimal())
            own += sorted(numbered, key=plain)
        elif role == "options":
            lettered, clash = _option_columns(list(free))
            if lettered and own:
                clash = f"`{own[0]}` and `{lettered[0]}` both give options; {_choose(role, own[0])}"
            own, clashes = own or lettered, [*clashes, *filter(None, [clash])]
        found[role] = own
    used = {header for own in found.values() for header in own}
    settings = tuple(header for header in headers if header not in used and _is_setting(header, named))
    used.update(settings)
    others = tuple(header for header in headers if header not in used)
    return Roles({role: tuple(own) for role, own in found.items() if own}, settings, others, next(iter(clashes), None))


def _is_setting(header: str, named: Named) -> bool:
    is_switched_off = any(plain(role) == plain(header) for role in named)
    return not is_switched_off and bool(setting_of(header) or _SETTING.fullmatch(plain(header)))


def twice(role: str, headers: Sequence[str]) -> str:
    return f"`{'` and `'.join(headers)}` could both be the {role}; {_choose(role, headers[0])}"


def _choose(role: str, header: str) -> str:
    several = ", with several joined by |" if role in TAKE_SEVERAL else ""
    return f'rename one, or choose with columns: "{role}={header}"{several}'


def _option_columns(headers: Sequence[str]) -> tuple[list[str], str | None]:
    """A, B, C or `option 1`, `option 2`, in that order wherever they stand."""
    series: dict[tuple[str, bool], dict[int, list[str]]] = {}
    for header in headers:
        if (match := _OPTION.fullmatch(plain(header))) is None:
            continue
        word, mark = match.groups()
        if mark.isalpha() or word not in ("", "answer"):  # `answer 1` is as likely one annotator's
            place = ascii_lowercase.index(mark) + 1 if mark.isalpha() else int(mark)
            series.setdefault((word, mark.isalpha()), {}).setdefault(place, []).append(header)
    for by_place in series.values():
        places = list(takewhile(by_place.__contains__, range(0 if 0 in by_place else 1, 100)))
        if len(places) < 2:
            continue
        columns = [by_place[place][0] for place in places]
        if repeated := next((by_place[place] for place in places if len(by_place[place]) > 1), None):
            return columns, twice("options", repeated)
        if later := next((by_place[at] for at in by_place if 0 < at - places[-1] <= _MAX_GAP), None):
            mend = f'rename it, or list them with columns: "options={"|".join(columns)}"'
            return columns, f"the options skip from `{columns[-1]}` to `{later[0]}`; {mend}"
        return columns, None
    return [], None
