"""Which files the page can play beside each row, and its links to them."""

import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from avlm.evals.comparison.gather import Comparison
from avlm.evals.comparison.runs import Run
from avlm.evals.footage import short_name
from avlm.evals.report.places import Place, places_of
from avlm.media.paths import MediaRef, as_spelt_on_disk, is_still

MAX_SECONDS = 30  # to look for the files: a dead mount never answers


def find_players(comparison: Comparison, folder: Path, video_root: Path | None) -> dict[str, Any]:
    """Each distinct clip or stretch, and by row the numbers of its own. `folder` is the page's."""
    media = _media_by_row(comparison, places_of(comparison.runs, video_root))
    files = _files_on_disk(dict.fromkeys(medium.path for own in media.values() for medium in own))
    # A browser follows `..` along the address that it was given, which may or may not lead through a symlink.
    folders = (folder.absolute(), folder.resolve())
    numbers: dict[MediaRef, int] = {}
    of_rows = {
        row: [numbers.setdefault(medium, len(numbers)) for medium in own if medium.path in files]
        for row, own in media.items()
    }
    players = [
        {
            "links": list(dict.fromkeys(_link(files[medium.path], start) for start in folders)),
            "name": short_name(medium),
            "isSound": medium.kind == "sound",
            "start": medium.start or 0,
            "end": medium.end,
        }
        for medium in numbers
    ]
    return {"players": players, "playersOfRows": {row: own for row, own in of_rows.items() if own}}


def _media_by_row(comparison: Comparison, places: Mapping[Run, Place]) -> dict[int, dict[MediaRef, None]]:
    """Runs may differ in them, by `trim` or `video_root`. A text_only run doesn't record a clip's kind or stretch."""
    runs = [run for run in comparison.runs if not run.settings.get("text_only")]
    media: dict[int, dict[MediaRef, None]] = {}
    for (questions, place), run in {(run.questions, places[run]): run for run in runs}.items():
        for row, question in zip(comparison.rows.of[run].tolist(), questions, strict=True):
            media.setdefault(row, {}).update(dict.fromkeys(filter(_has_duration, place.media_of(question))))
    return media


def _has_duration(medium: MediaRef) -> bool:
    return medium.kind != "image" and not medium.frames and not is_still(medium.path)


def _files_on_disk(paths: Iterable[str]) -> dict[str, str]:
    """How each is spelt there. A folder of frames is left out."""
    found: dict[str, str] = {}
    files = ((path, spelt) for path in paths if os.path.isfile(spelt := as_spelt_on_disk(path)))  # noqa: PTH113
    search = threading.Thread(target=found.update, args=[files], daemon=True)
    search.start()
    search.join(MAX_SECONDS)
    return found.copy()


def _link(path: str, folder: Path) -> str:
    """Relative, so that it holds when the page and the clips move together, or are served."""
    return quote(os.fsencode(os.path.relpath(path, folder)))
