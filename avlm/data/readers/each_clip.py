"""A short file of questions that names no clip asks each question of each clip in `video_root`."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path, PurePath

from avlm.config.parts import Data
from avlm.console import say, warn
from avlm.data.flat.cells import names_media
from avlm.data.flat.headers import MEDIA, TIMES, plain
from avlm.data.flat.normaliser import Normaliser
from avlm.data.readers.record import Record
from avlm.errors import RefusedError, count
from avlm.limits import MAX_QUESTIONS
from avlm.media.paths import STILL_SUFFIXES

# The first kind that the folder has is asked about, so that thumbnails beside videos are not.
_SUFFIXES = {
    "video": ".mp4 .m4v .mov .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .mxf .dv .flv .wmv .ogv .3gp .gif",
    "audio": ".wav .mp3 .flac .m4a .aac .ogg .opus .aiff",
    "image": " ".join(STILL_SUFFIXES),
}
_LIKE_A_CLIP = re.compile(r"(clip|video|file)(id|name|no|nr|number|path)?")


def of_each_clip(records: Iterator[Record], normaliser: Normaliser) -> Iterator[Record]:
    """The records of any other file pass as they are."""
    data, questions = normaliser.data, []
    for record in records:
        questions.append(record)
        roles = normaliser.roles_of(record.fields)
        has_own_media = not roles or any(kind in roles.headers or normaliser.named.get(kind) for kind in MEDIA)
        if has_own_media or data.text_only or len(questions) > MAX_QUESTIONS:
            yield from chain(questions, records)
            return
    kind, clips = _clips(data) if questions else ("", [])
    if not clips:
        yield from questions
        return
    _require_about_any_clip(questions, clips, normaliser)
    _announce(questions, clips, normaliser)
    for clip in clips:
        for question in questions:
            if kind in question.fields:
                raise RefusedError(f"{data.data_path}: rename the column `{kind}`, which each clip's name needs")
            yield Record.of(question.line, {kind: clip} | question.fields, question.problem)


def _announce(questions: Sequence[Record], clips: Sequence[str], normaliser: Normaliser) -> None:
    """An answer seldom holds for every clip, so a file with answers may name its clips in a way that we missed."""
    data = normaliser.data
    message = (
        f"{data.data_path} has no column `video`, so every question is asked of every clip in {data.video_root}: "
        f"{count(len(questions), 'question')} of {count(len(clips), 'clip')}, such as {clips[0]}"
    )
    if len(clips) > 1 and any("answer" in normaliser.roles(tuple(row.fields)).headers for row in questions):
        mend = 'If each row is about one clip, give its path in a column `video`, or set columns: "video=HEADER"'
        warn(f"{message}. Each answer counts for all of them. {mend}", affects_scores=True)
    else:
        say(message)


def _clips(data: Data) -> tuple[str, list[str]]:
    """The folders within count only if `video_root` was set: the data file may lie in a home folder."""
    names, seen = [], set()
    for folder, folders, files in os.walk(data.video_root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # links may run in a circle
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        folders[:] = [name for name in folders if data.is_set("video_root") and not name.startswith(".")]
        names += [str(Path(folder, name).relative_to(data.video_root)) for name in files if not name.startswith(".")]
    for kind, suffixes in _SUFFIXES.items():
        if clips := sorted(name for name in names if name.lower().endswith(tuple(suffixes.split()))):
            if odd := next((name for name in clips if re.search("[\udc80-\udcff]", name)), None):
                raise RefusedError(f"the name of the clip {odd!a} in {data.video_root} is not UTF-8; rename it")
            return kind, clips
    return "", []


def _require_about_any_clip(questions: Sequence[Record], clips: Sequence[str], normaliser: Normaliser) -> None:
    """Otherwise the rows have clips of their own, in a column of another name."""
    stems, asked = {PurePath(clip).stem.casefold() for clip in clips}, set()
    for line, _, fields, *_ in questions:
        roles, where = normaliser.roles(tuple(fields)), f"{normaliser.data.data_path}, line {line}"
        for header in roles.others:
            cell = str(fields[header])
            is_clip_number = len(clips) > 1 and _LIKE_A_CLIP.fullmatch(plain(header))
            if names_media(cell) or is_clip_number or (cell.casefold() in stems and not cell.isdecimal()):
                mend = f'if `{header}` is the clip\'s path, with its suffix, set columns: "video={header}"'
                raise RefusedError(f"{where}: there is no column `video`; {mend}")
        question = str(
            [fields[header] for role in ("question", "options", "system") for header in roles.headers.get(role, ())]
        )
        if len(clips) > 1 and (question in asked or roles.headers.keys() & TIMES):
            sign = "this question comes twice" if question in asked else "the rows have times"
            raise RefusedError(
                f"{where}: there is no column `video`, but {sign}, so they can't be meant for each of the "
                f'{len(clips):,} clips in {normaliser.data.video_root}. Add it, or set columns: "video=HEADER"'
            )
        asked.add(question)
