"""Which frames stand beside each row. A strip is one view of one clip, shared by all the rows that had it."""

from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from avlm.errors import count
from avlm.evals.choices.grading import Standing
from avlm.evals.comparison.answers import Answer
from avlm.evals.comparison.gather import Comparison
from avlm.evals.comparison.runs import Frames, Run
from avlm.evals.footage import short_name
from avlm.evals.report.places import Place, places_of
from avlm.evals.report.views import FRAMES_A_STRIP, FrameSet
from avlm.media.paths import MediaRef

MAX_DECODE_SECONDS = 60
_HAS_DECORD = find_spec("decord") is not None


class Strips(NamedTuple):
    """The page's strips of frames, the rows that show each, and a note on what is left out."""

    strips: list[dict[str, Any]]
    of_rows: dict[int, list[tuple[int, list[int]]]]  # a row's strips by number, and the runs that saw each
    note: str


class _Showing(NamedTuple):
    """What one run was shown of one of a row's media."""

    row: int
    medium: MediaRef
    frames: Frames
    answer: Answer


def make_strips(comparison: Comparison, interest_by_row: list[int], video_root: Path | None, max_clips: int) -> Strips:
    if not max_clips or not all(map(find_spec, ("av", "PIL", "psutil"))):
        reason = "this Python lacks av, pillow or psutil" if max_clips else "--max-clips is 0"
        return Strips([], {}, f"No frames are shown, because {reason}.")
    from avlm.evals.report.thumbnails import draw_strips

    runs, places = comparison.runs, places_of(comparison.runs, video_root)
    seen: dict[tuple[int, MediaRef], None] = {}
    unseen: dict[MediaRef, str] = {}
    for run in runs:
        for row, medium, frames, answer in _showings(comparison, run, places[run]):
            if frames != ():
                seen[row, medium] = None
            elif not unseen.get(medium):
                unseen[medium] = answer.causes[0] if answer.causes else ""
    interest = Counter[MediaRef]()
    for row, medium in seen:
        interest[medium] += interest_by_row[row]
    ranks = {medium: rank for rank, (medium, _) in enumerate(interest.most_common(max_clips))}

    views = _views(comparison, places, ranks)
    wanted = sorted(dict.fromkeys(view for own in views.values() for view in own), key=lambda view: ranks[view.medium])
    timeout = runs[0].settings.get("decode_timeout_seconds", MAX_DECODE_SECONDS)
    strips = draw_strips(wanted, min(MAX_DECODE_SECONDS, timeout))
    numbers = {view: number for number, view in enumerate(wanted)}
    of_rows = {row: [(numbers[view], seen_by) for view, seen_by in own.items()] for row, own in views.items()}
    causes = [cause for medium, cause in unseen.items() if medium not in interest]
    note = _note(dict(zip(wanted, strips, strict=True)), len(interest), causes)
    if blind := list(filter(_why_blind, runs)):
        causes = list(dict.fromkeys(map(_why_blind, blind)))
        note += f" No frames were shown in {comparison.name_runs(blind)} ({' or '.join(causes)})."
    named = [strip | {"name": short_name(view.medium)} for view, strip in zip(wanted, strips, strict=True)]
    return Strips(named, of_rows, note)


def _note(strips: dict[FrameSet, dict[str, Any]], seen: int, causes_of_unseen: list[str]) -> str:
    shown = {view.medium for view, strip in strips.items() if "frames" in strip}
    errors = {view.medium: strip["error"] for view, strip in strips.items() if "error" in strip}
    clips = seen + len(causes_of_unseen)
    if not clips:
        return "No row has frames."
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


def _showings(comparison: Comparison, run: Run, place: Place) -> Iterator[_Showing]:
    if _why_blind(run):
        return
    rows = zip(comparison.rows.of[run].tolist(), run.questions, run.frames, run.answers, strict=True)
    for row, asked, frames, answer in rows:
        was_shown = frames != () or answer.outcome != Standing.FAILED
        for number, medium in enumerate(medium for medium in place.media_of(asked) if medium.kind != "sound"):
            # A record has the frames of the first only.
            others: Frames = () if not was_shown else (0,) if medium.kind == "image" else None
            yield _Showing(row, medium, others if number else frames, answer)


def _why_blind(run: Run) -> str:
    if run.settings.get("text_only"):
        return "text_only: true"
    return "include_video: false" if run.settings.get("include_video") is False else ""


def _views(
    comparison: Comparison, places: dict[Run, Place], media: dict[MediaRef, int]
) -> dict[int, dict[FrameSet, list[int]]]:
    """For each row on one of those media, the runs that had each view of it."""
    views: dict[int, dict[FrameSet, list[int]]] = {}
    for number, run in enumerate(comparison.runs):
        decoder = "decord" if run.settings.get("video_decoder") == "decord" and _HAS_DECORD else "pyav"
        square = bool(run.settings.get("resize"))
        for row, medium, frames, _ in _showings(comparison, run, places[run]):
            if medium in media and frames != ():
                view = FrameSet(medium, frames, decoder, square) if frames else FrameSet(medium, None)
                seen_by = views.setdefault(row, {}).setdefault(view, [])
                if number not in seen_by:  # a row may show one medium twice
                    seen_by.append(number)
    return {row: _without_needless_guesses(own) for row, own in views.items()}


def _without_needless_guesses(views: dict[FrameSet, list[int]]) -> dict[FrameSet, list[int]]:
    known = {view.medium for view in views if view.indices}
    return {view: runs for view, runs in views.items() if view.indices or view.medium not in known}
