"""The `columns` setting, which says what a file calls the columns of a flat row. It is kept as one line of text."""

import re
from collections.abc import Mapping

LABELS = ("id", "class", "super_category", "fine_category", "evaluation_type", "metadata")
ROLES = (
    "video", "image", "audio", "question", "options", "answer", "system", "start_time", "end_time", "video_start",
    "video_end", "sample_fps", "fps", "nframes", "max_frames", *LABELS,
)  # fmt: skip
TAKE_SEVERAL = ("video", "image", "audio", "options")
_BETWEEN_ENTRIES = re.compile(r"[,;](?=\s*[\w -]+=)")  # a header may hold a comma too
_FORM = "should give the file's header for each of our names, as in video=Clip,question=Text"


def parse_columns(value: object) -> dict[str, tuple[str, ...]]:
    """Each role's headers. A role with none is switched off, so that a column of its name is only kept."""
    if isinstance(value, str):
        entries = [entry.partition("=") for entry in _BETWEEN_ENTRIES.split(value) if entry.strip()]
        if not all(equals for _, equals, _ in entries):
            raise ValueError(_FORM)
        given = [(role, headers) for role, _, headers in entries]
    elif isinstance(value, Mapping):
        given = list(value.items())
    else:
        raise ValueError(_FORM)
    named: dict[str, tuple[str, ...]] = {}
    for typed, headers in given:
        role = re.sub(r"[-\s]", "_", str(typed).strip().lower())
        if role not in ROLES:
            raise ValueError(f"{typed} is none of our names, which come first: {', '.join(ROLES)}")
        if role in named:
            raise ValueError(f"it names {role} twice; join several headers by |")
        listed = headers if isinstance(headers, list | tuple) else ("" if headers is None else str(headers)).split("|")
        named[role] = tuple(filter(None, (str(header).strip() for header in listed)))
        if len(named[role]) > 1 and role not in TAKE_SEVERAL:
            raise ValueError(f"{role} takes one column")
    return named


def spell_columns(value: object) -> str:
    """One spelling for each meaning, so that a resume and a sweep can compare them."""
    named = parse_columns(value)
    return ",".join(f"{role}={'|'.join(named[role])}" for role in ROLES if role in named)
