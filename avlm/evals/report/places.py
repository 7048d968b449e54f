"""Where a run's media are now."""

import os
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from avlm.evals.comparison.runs import Run
from avlm.evals.record import Question
from avlm.media.paths import Media, MediaRef


class Place(NamedTuple):
    """The folder that a run's paths start at, and the one that they started at when it ran."""

    root: str
    earlier_root: str

    def media_of(self, row: Question) -> Media:
        """Without a row's own frame settings: which frames they gave is in its record."""
        return _located(self, row.media or ((MediaRef(row.clip),) if row.clip else ()))

    def locate(self, path: str) -> str:
        """From a path as in the eval file, or as the run located it."""
        path = path.removeprefix(f"{self.earlier_root}/") if self.earlier_root else path
        return os.path.join(self.root, os.path.expanduser(path))  # noqa: PTH111, PTH118 (never raises)


def places_of(runs: list[Run], video_root: Path | None) -> dict[Run, Place]:
    """The earlier tool recorded no video_root, so its runs borrow another's."""
    recorded = {run: run.settings.get("video_root") or "" for run in runs}
    borrowed = next(filter(None, recorded.values()), ".")
    return {run: Place(str(Path(video_root or root or borrowed).absolute()), root) for run, root in recorded.items()}


@lru_cache(maxsize=1 << 16)
def _located(place: Place, media: Media) -> Media:
    return tuple(
        medium._replace(
            path=place.locate(medium.path), frames=tuple(map(place.locate, medium.frames)), fps=None, max_frames=None
        )
        for medium in media
    )
