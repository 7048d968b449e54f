"""The difference between two runs, row by row. Pairing cancels what the rows' own difficulty adds to the noise."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from avlm.evals.earlier_tool import comparable_question
from avlm.evals.footage import has_stretch
from avlm.evals.intervals import Estimate, estimate_mean
from avlm.evals.record import Question, split_by
from avlm.media.paths import MediaRef

WITHIN_NOISE = "within noise"


class Scored(NamedTuple):
    """A row and what it earned: 1 or 0 for a choice, or the judge's score."""

    row: Question
    value: int


class _Pair(NamedTuple):
    row: Question
    ours: int
    theirs: int


def estimate_score(
    scored: list[Scored], limits: tuple[int, int] = (0, 1), weights: list[float] | None = None
) -> Estimate:
    return estimate_mean([item.value for item in scored], [item.row.footage for item in scored], limits, weights)


def compare(ours: Sequence[Scored], baseline: Sequence[Scored], widest: int = 1) -> dict[str, Any]:
    """Ours minus the baseline's, on the rows that both have. No row can differ by more than `widest`."""
    our_keys, their_keys = row_keys([[scored.row for scored in run] for run in (ours, baseline)])
    theirs = dict(zip(their_keys, baseline, strict=True))
    keyed = zip(our_keys, ours, strict=True)
    both = ((scored, theirs[key]) for key, scored in keyed if key in theirs)
    pairs = [_Pair(finer(our.row, their.row), our.value, their.value) for our, their in both]
    return {
        "same_rows": len(pairs) == len(ours) == len(baseline),
        "num_only_here": len(ours) - len(pairs),
        "num_only_in_baseline": len(baseline) - len(pairs),
        **_difference(pairs, widest),
        "per_class": {name: _difference(part, widest) for name, part in split_by("class", pairs).items()},
    }


def finer(row: Question, same: Question) -> Question:
    """Of one row in two runs, the one that was trimmed, if only one was. Its stretch is the pair's cluster."""
    return same if has_stretch(same.media) and not has_stretch(row.media) else row


def _difference(pairs: list[_Pair], widest: int) -> dict[str, Any]:
    gains = [pair.ours - pair.theirs for pair in pairs]
    difference = estimate_mean(gains, [pair.row.footage for pair in pairs], (-widest, widest))
    return {
        "num_paired": len(pairs),
        "mean": fmean(pair.ours for pair in pairs) if pairs else None,
        "baseline_mean": fmean(pair.theirs for pair in pairs) if pairs else None,
        "difference": difference.mean,
        "ci95": difference.interval,
        "num_better": sum(gain > 0 for gain in gains),
        "num_worse": sum(gain < 0 for gain in gains),
    }


def finding(interval: Sequence[float] | None) -> str:
    """What a difference's interval shows."""
    if interval is None:
        return "too few clips"
    low, high = interval
    return "better" if low > 0 else "worse" if high < 0 else WITHIN_NOISE


def different_rows(comparison: dict[str, Any], name: object, baseline_name: object) -> str | None:
    if comparison["same_rows"]:
        return None
    return (
        f"the runs were scored on different rows: {comparison['num_only_here']:,} only in {name}, and "
        f"{comparison['num_only_in_baseline']:,} only in {baseline_name}. "
        f"The difference is on the {comparison['num_paired']:,} that they share"
    )


def row_keys(runs: Sequence[Sequence[Question]]) -> list[list[Hashable]]:
    """Neither a row's place nor its id is enough: samples differ, and ids may repeat, lack, or outlive an edit."""
    depth = max(map(_telling_depth, runs))
    # The times of clips that are already cut are mere labels.
    times_tell = any(has_stretch(row.media) for rows in runs for row in rows)
    media_tell = all(any(row.media for row in rows) for rows in runs)  # a text_only run records none
    return [_keys(rows, depth, times_tell, media_tell) for rows in runs]


def _telling_depth(rows: Sequence[Question]) -> int:
    """How many of a path's last parts it takes to tell apart the clips of rows with one id."""
    clips, depth = {(str(row.id), row.clip) for row in rows if row.id is not None and row.clip}, 1
    while len({(name, _tail(clip, depth)) for name, clip in clips}) < len(clips):
        depth += 1
    return depth


def _tail(path: str, depth: int) -> str:
    return "/".join(path.split("/")[-depth:])


def _keys(rows: Sequence[Question], depth: int, times_tell: bool, media_tell: bool) -> list[Hashable]:
    seen: Counter[Hashable] = Counter()
    keys: list[Hashable] = []
    for row in rows:
        # With an id, the clips may have moved to another folder.
        clip = row.clip if row.id is None or row.clip is None else _tail(row.clip, depth)
        shown = (clip, *_beyond_the_clip(row, depth, times_tell, media_tell))
        content = (str(row.id), row.kind, shown, comparable_question(row), "".join(row.truth.split()))
        seen[content] += 1
        keys.append((content, seen[content]))
    return keys


def _beyond_the_clip(row: Question, depth: int, times_tell: bool, media_tell: bool) -> Iterator[Hashable]:
    """What else tells a row's footage from another's. It is the same whether or not a run trimmed the row."""
    for place, medium in enumerate(row.media if row.media and media_tell else (MediaRef(""),)):
        if place or medium.frames:
            yield tuple(_tail(path, depth) for path in medium.frames or (medium.path,))
        if times_tell:
            start, end = (medium.start, medium.end) if medium.is_stretch else row.times
            yield start or 0, end
