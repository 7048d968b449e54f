"""Which frames stand beside each row. A strip is one view of one clip, shared by all the rows that had it."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from avlm.errors import count
from avlm.evals.comparison.answers import Answer
from avlm.evals.comparison.gather import Comparison
from avlm.evals.comparison.runs import Frames, Run
from avlm.evals.report.views import FRAMES_A_STRIP, FrameSet

MAX_DECODE_SECONDS = 60
_HAS_DECORD = find_spec("decord") is not None


class Strips(NamedTuple):
    """The page's strips of frames, the rows that show each, and a note on what is left out."""

    strips: list[dict[str, Any]]
    of_rows: dict[int, list[tuple[int, list[int]]]]  # a row's strips by number, and the runs that saw each
    note: str


class _Showing(NamedTuple):
    """What one run was shown of one row's clip."""

    row: int
    path: str
    frames: Frames
    answer: Answer


def make_strips(comparison: Comparison, interest_by_row: list[int], video_root: Path | None, max_clips: int) -> Strips:
    if not max_clips or not all(map(find_spec, ("av", "PIL", "psutil"))):
        reason = "this Python lacks av, pillow or psutil" if max_clips else "--max-clips is 0"
        return Strips([], {}, f"No frames are shown, because {reason}.")
    from avlm.evals.report.thumbnails import draw_strips

    runs, roots = comparison.runs, _roots(comparison.runs, video_root)
    seen: dict[tuple[int, str], None] = {}
    unseen: dict[str, str] = {}
    for run in runs:
        for row, path, frames, answer in _showings(comparison, run, roots[run]):
            if frames != ():
                seen[row, path] = None
            elif not unseen.get(path):
                unseen[path] = answer.causes[0] if answer.causes else ""
    interest = Counter[str]()
    for row, path in seen:
        interest[path] += interest_by_row[row]
    ranks = {path: rank for rank, (path, _) in enumerate(interest.most_common(max_clips))}

    views = _views(comparison, roots, ranks)
    wanted = sorted(dict.fromkeys(view for own in views.values() for view in own), key=lambda view: ranks[view.path])
    timeout = runs[0].settings.get("decode_timeout_seconds", MAX_DECODE_SECONDS)
    strips = draw_strips(wanted, min(MAX_DECODE_SECONDS, timeout))
    numbers = {view: number for number, view in enumerate(wanted)}
    of_rows = {row: [(numbers[view], seen_by) for view, seen_by in own.items()] for row, own in views.items()}
    causes = [cause for path, cause in unseen.items() if path not in interest]
    return Strips(strips, of_rows, _note(dict(zip(wanted, strips, strict=True)), len(interest), causes))


def _note(strips: dict[FrameSet, dict[str, Any]], seen: int, causes_of_unseen: list[str]) -> str:
    shown = {view.path for view, strip in strips.items() if "frames" in strip}
    errors = {view.path: strip["error"] for view, strip in strips.items() if "error" in strip}
    clips = seen + len(causes_of_unseen)
    note = f"Frames are shown for {len(shown):,} of {clips:,} clips, at most {FRAMES_A_STRIP} of each."
    if len(shown | errors.keys()) < seen:
        note += " --max-clips keeps the page small, and prefers clips with disagreements and wrong answers."
    if causes_of_unseen:
        example = next((f" ({cause})" for cause in causes_of_unseen if cause.startswith("Inference failed")), "")
        note += f" {count(len(causes_of_unseen), 'clip')} never reached a model{example}."
    if errors:
        example = next(iter(errors.values()))
        note += f" {len(errors):,} couldn't be read ({example}). If the clips have moved, pass --video-root."
    return note


def _roots(runs: list[Run], video_root: Path | None) -> dict[Run, Path]:
    """The earlier tool recorded no video_root, so its runs borrow another's."""
    recorded = {run: run.settings.get("video_root") for run in runs}
    borrowed = next(filter(None, recorded.values()), ".")
    return {run: Path(video_root or root or borrowed).absolute() for run, root in recorded.items()}


def _showings(comparison: Comparison, run: Run, root: Path) -> Iterator[_Showing]:
    locate = cache(lambda clip: os.path.join(root, os.path.expanduser(clip)))  # noqa: PTH111, PTH118 (never raises)
    rows = zip(comparison.rows.of[run].tolist(), run.questions, run.frames, run.answers, strict=True)
    return (_Showing(row, locate(asked.clip), frames, answer) for row, asked, frames, answer in rows if asked.clip)


def _views(
    comparison: Comparison, roots: dict[Run, Path], paths: dict[str, int]
) -> dict[int, dict[FrameSet, list[int]]]:
    """For each row on one of those clips, the runs that had each view of it. Known frames beat guessed ones."""
    views: dict[int, dict[FrameSet, list[int]]] = {}
    for number, run in enumerate(comparison.runs):
        decoder = "decord" if run.settings.get("video_decoder") == "decord" and _HAS_DECORD else "pyav"
        for row, path, frames, _ in _showings(comparison, run, roots[run]):
            if path in paths and frames != ():
                view = (
                    FrameSet(path, frames, decoder, bool(run.settings.get("resize")))
                    if frames
                    else FrameSet(path, None)
                )
                views.setdefault(row, {}).setdefault(view, []).append(number)
    return {row: {view: runs for view, runs in own.items() if view.indices} or own for row, own in views.items()}
