"""A short file of questions that names no clip asks each question of each clip in `video_root`."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path, PurePath

from avlm.config.parts import Data
from avlm.data.flat.cells import names_media
from avlm.data.flat.headers import MEDIA, TIMES
from avlm.data.flat.normaliser import Normaliser
from avlm.data.readers.record import Record
from avlm.errors import RefusedError
from avlm.limits import MAX_QUESTIONS

# The first kind that the folder has is asked about, so that thumbnails beside videos are not.
_SUFFIXES = {
    "video": ".mp4 .m4v .mov .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .mxf .dv .flv .wmv .ogv .3gp .gif",
    "audio": ".wav .mp3 .flac .m4a .aac .ogg .opus .aiff",
    "image": ".jpg .jpeg .png .bmp .webp .tif .tiff",
}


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
    for clip in clips:
        for question in questions:
            if kind in question.fields:
                raise RefusedError(f"{data.data_path}: rename the column `{kind}`, which each clip's name needs")
            yield Record.of(question.line, {kind: clip} | question.fields, question.problem)


def _clips(data: Data) -> tuple[str, list[str]]:
    """The folders within count only if `video_root` was set: the data file may lie in a home folder."""
    names = []
    for folder, folders, files in os.walk(data.video_root):
        folders[:] = [name for name in folders if data.is_set("video_root") and not name.startswith(".")]
        names += [str(Path(folder, name).relative_to(data.video_root)) for name in files if not name.startswith(".")]
    for kind, suffixes in _SUFFIXES.items():
        if clips := sorted(name for name in names if name.lower().endswith(tuple(suffixes.split()))):
            if odd := next((name for name in clips if not name.isprintable() and _is_undecodable(name)), None):
                raise RefusedError(f"the name of the clip {odd!a} in {data.video_root} is not UTF-8; rename it")
            return kind, clips
    return "", []


def _is_undecodable(name: str) -> bool:
    return any("\udc80" <= character <= "\udcff" for character in name)


def _require_about_any_clip(questions: Sequence[Record], clips: Sequence[str], normaliser: Normaliser) -> None:
    """Otherwise the rows have clips of their own, in a column of another name."""
    stems, asked = {PurePath(clip).stem.casefold() for clip in clips}, set()
    for line, _, fields, *_ in questions:
        roles, where = normaliser.roles(tuple(fields)), f"{normaliser.data.data_path}, line {line}"
        for header in roles.others:
            cell = str(fields[header])
            if names_media(cell) or (cell.casefold() in stems and not cell.isdecimal()):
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
