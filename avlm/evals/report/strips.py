"""Which frames stand beside each row. A strip is one view of one clip, shared by all the rows that had it."""

import os
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from avlm.evals.record import Prediction
from avlm.evals.report.rows import Case
from avlm.evals.report.runs import Run
from avlm.evals.report.views import FRAMES_A_STRIP, FrameSet

MAX_DECODE_SECONDS = 60
_HAS_DECORD = find_spec("decord") is not None


class Strips(NamedTuple):
    """The page's strips of frames, the cases that show each, and a note on what is left out."""

    strips: list[dict[str, Any]]
    of_cases: list[list[tuple[int, list[int]]]]  # for each case its strips' numbers, and the runs that saw each
    note: str


def make_strips(cases: list[Case], runs: list[Run], video_root: Path | None, max_clips: int) -> Strips:
    if not max_clips or not all(map(find_spec, ("av", "PIL", "psutil"))):
        reason = "this Python lacks av, pillow or psutil" if max_clips else "--max-clips is 0"
        return Strips([], [[] for _ in cases], f"No frames are shown, because {reason}.")
    from avlm.evals.report.thumbnails import draw_strips

    roots = _roots(runs, video_root)
    views = [_views(case, runs, roots) for case in cases]
    interest: Counter[str] = Counter()
    for case, seen in zip(cases, views, strict=True):
        interest.update({view.path: case.interest for view in seen})
    ranks = {path: rank for rank, (path, _) in enumerate(interest.most_common(max_clips))}
    wanted = list(dict.fromkeys(view for seen in views for view in seen if view.path in ranks))
    wanted.sort(key=lambda view: ranks[view.path])
    timeout = runs[0].settings.get("decode_timeout_seconds", MAX_DECODE_SECONDS)
    strips = draw_strips(wanted, min(MAX_DECODE_SECONDS, timeout))

    numbers = {view: number for number, view in enumerate(wanted)}
    of_cases = [[(numbers[view], seen_by) for view, seen_by in seen.items() if view in numbers] for seen in views]
    return Strips(strips, of_cases, _note(dict(zip(wanted, strips, strict=True)), len(interest)))


def _note(strips: dict[FrameSet, dict[str, Any]], clips: int) -> str:
    shown = {view.path for view, strip in strips.items() if "frames" in strip}
    errors = {view.path: strip["error"] for view, strip in strips.items() if "error" in strip}
    note = f"Frames are shown for {len(shown):,} of {clips:,} clips, at most {FRAMES_A_STRIP} of each."
    if len(shown | errors.keys()) < clips:
        note += " --max-clips keeps the page small, and prefers clips with disagreements and wrong answers."
    if errors:
        example = next(iter(errors.values()))
        note += f" {len(errors):,} couldn't be read ({example}). If the clips have moved, pass --video-root."
    return note


def _roots(runs: list[Run], video_root: Path | None) -> list[Path]:
    """The earlier tool recorded no video_root, so its runs borrow another's."""
    recorded = [run.settings.get("video_root") for run in runs]
    return [Path(video_root or root or next(filter(None, recorded), ".")).absolute() for root in recorded]


def _views(case: Case, runs: list[Run], roots: list[Path]) -> dict[FrameSet, list[int]]:
    views: dict[FrameSet, list[int]] = {}
    for number, answer in enumerate(case.answers):
        if answer and (view := _view(answer.row, runs[number], roots[number])):
            views.setdefault(view, []).append(number)
    return {view: seen_by for view, seen_by in views.items() if view.indices} or views


def _view(row: Prediction, run: Run, root: Path) -> FrameSet | None:
    if not row.clip:
        return None
    path = os.path.join(root, os.path.expanduser(row.clip))  # noqa: PTH111, PTH118 (quicker, and never raises)
    if "frame_indices" not in row.record:
        return FrameSet(path, None)
    indices = row.record["frame_indices"]
    if not indices or not isinstance(indices, list) or not all(type(index) is int and index >= 0 for index in indices):
        return None
    decoder = "decord" if run.settings.get("video_decoder") == "decord" and _HAS_DECORD else "pyav"
    return FrameSet(path, tuple(indices), decoder, bool(run.settings.get("resize")))
