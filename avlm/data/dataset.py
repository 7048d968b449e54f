"""The selected rows of a data file, grouped by clip."""

import hashlib
import os
import random
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pydantic_core import from_json

from avlm.config.parts import Data
from avlm.config.presets import Preset
from avlm.data.flat.audit import Audit
from avlm.data.flat.normaliser import Normaliser, kept_columns
from avlm.data.label_times import LabelTimes
from avlm.data.readers import read_records
from avlm.data.readers.record import Record
from avlm.data.rows import Row, RowRules, media_of, parse_row
from avlm.errors import RefusedError, naming
from avlm.media.paths import Media, MediaRef, as_spelt_on_disk, is_url

_PARTING = b"\0"  # no JSON text holds it


class ClipRows(NamedTuple):
    """A unit of work: the rows that show the same media, or one row that shows none."""

    media: Media
    indices: Sequence[int]

    @property
    def path(self) -> str | None:
        return self.media[0].path if self.media else None


def locate_clip(path: str, video_root: Path) -> str:
    """The file that a row's path names."""
    if is_url(path) or "\0" in path:
        return path
    return as_spelt_on_disk(str(video_root / os.path.expanduser(path)))  # noqa: PTH111


class Dataset:
    """A run's rows. They wait in a private file, so a million take little memory and no edit can reach them."""

    def __init__(self, data: Data, preset: Preset, on_malformed: Callable[[int, str], None] | None = None) -> None:
        """With `on_malformed`, a malformed line is given to it with the cause, and skipped."""
        locate = cache(lambda path: MediaRef(locate_clip(path, data.video_root)))
        self._data = data
        self._rules = RowRules(preset, data.text_only, data.continues_format_1, locate, bool(data.trim))
        self._flat_rules = self._rules._replace(trim=data.trim is not False, continues_format_1=False)
        self._normaliser, self.label_times = Normaliser(data), LabelTimes()
        self._spool = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        self._offsets = array("q", [0])
        self._lines = array("q")
        self._problems: dict[int, str] = {}  # that the reader saw, by row number
        audit = Audit(self._normaliser)
        content, end, shared = hashlib.sha256(), 0, cache(lambda media: media)
        clips: list[Media] = []
        with naming(f"{tempfile.gettempdir()} (TMPDIR)"):
            for record in read_records(self._normaliser, on_malformed):
                if record.problem:
                    self._problems[len(clips)] = record.problem
                self._lines.append(record.line)
                self._offsets.append(end := end + self._spool.write(record.json + _PARTING + record.written))
                content.update(record.written or record.json)
                clips.append(shared(self._media_of(record, audit)))
            self._spool.flush()
        audit.finish()
        self.names_a_clip = any(clips)  # in any row of the file, selected or not
        if not clips:
            raise RefusedError(f"{data.cite('data_path')} holds no rows")

        self.rows_in_file = len(clips)
        self._selected = select_rows(len(clips), data.max_inference_samples, data.max_inference_samples_seed)
        self.fingerprints = {
            "data": content.hexdigest(),
            "selection": hashlib.sha256(array("q", self._selected)).hexdigest(),
        }
        by_clip: dict[Media, array[int]] = defaultdict(lambda: array("q"))
        for index, number in enumerate(self._selected):
            by_clip[clips[number]].append(index)
        self.rows_without_clip = by_clip.pop((), array("q"))
        self.clips = [ClipRows(*group) for group in by_clip.items()]
        self.groups = self.clips + [ClipRows((), [index]) for index in self.rows_without_clip]

    def _media_of(self, record: Record, audit: Audit) -> Media:
        roles = self._normaliser.roles_of(record.fields)
        if roles is None:
            media = media_of(record.fields, self._rules)
            if self._data.trim is None:
                self.label_times.see(record.fields, media)
            return media
        try:
            flat = self._normaliser.normalise(record.fields, roles)
            media = media_of(flat.fields, self._flat_rules)
            audit.see(record.line, record.fields, roles, flat, media)
        except RefusedError as error:
            raise RefusedError(f"{self._data.data_path}, line {record.line}: {error}") from None
        return media

    def __len__(self) -> int:
        return len(self._selected)

    def row(self, index: int) -> Row:
        number = self._selected[index]
        start, stop = self._offsets[number : number + 2]
        text, _, written = os.pread(self._spool.fileno(), stop - start, start).partition(_PARTING)
        fields, problem = from_json(text), self._problems.get(number)
        if roles := self._normaliser.roles_of(fields):
            flat = self._normaliser.normalise(fields, roles)
            columns = kept_columns(from_json(written) if written else fields)
            row = replace(parse_row(index, flat.fields, self._flat_rules), columns=columns)
            problem = problem or flat.problem
        else:
            row = parse_row(index, fields, self._rules)
        return replace(row, problem=problem) if problem else row

    def line(self, index: int) -> int:
        """Where the row starts in the file."""
        return self._lines[self._selected[index]]

    def require_some_clip(self) -> None:
        """One missing clip fails its own rows. When all are missing, it is the settings that are wrong."""
        data = self._data
        if not self.names_a_clip and not data.text_only:
            first = self.row(0)
            data.refuse_new_run(
                f"no row of {data.data_path} names a clip (line {self.line(0)}: "
                f"{first.problem or 'its keys are ' + ', '.join(first.columns or first.fields)}). Give each row's clip "
                "as `video`, name a flat row's columns with `columns`, set video_root to a folder of clips to ask a "
                "short file's questions of each, or set text_only: true if they are meant to be asked alone"
            )
        if self.clips and not any(os.path.exists(clip.path or "") for clip in self.clips):  # noqa: PTH110 (never raises)
            problem = f"none of the {len(self.clips):,} clips exists, such as {self.clips[0].path}"
            raise RefusedError(f"{problem}; check {data.cite('video_root')}")

    def close(self) -> None:
        self._spool.close()


def select_rows(count: int, limit: int | None, seed: int) -> Sequence[int]:
    """Row numbers in file order: the first `limit` for a negative seed, else a seeded sample."""
    if limit is None or not 0 < limit < count:
        return range(count)
    return range(limit) if seed < 0 else sorted(random.Random(seed).sample(range(count), limit))
