"""The difference between two runs, row by row. Pairing cancels what the rows' own difficulty adds to the noise."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from avlm.evals.earlier_tool import comparable_question
from avlm.evals.footage import has_stretch
from avlm.evals.intervals import Estimate, estimate_mean
from avlm.evals.record import Question, split_by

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
    """Of one row in two runs, the one that tells more of its footage. That is the pair's cluster."""
    return max(row, same, key=lambda one: (has_stretch(one.media), len(one.media)))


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
    clip_depth = max(_telling_depth((row.id, row.clip) for row in rows if row.id is not None) for rows in runs)
    depth = max(_telling_depth((row.id, path) for row in rows for path in _further_paths(row)) for rows in runs)
    # The times of clips that are already cut are mere labels.
    times_tell = any(has_stretch(row.media) for rows in runs for row in rows)
    media_tell = all(any(row.media for row in rows) for rows in runs)  # a text_only run records none
    return [_keys(rows, clip_depth, depth, times_tell, media_tell) for rows in runs]


def _further_paths(row: Question) -> list[str]:
    """All but the first, which is the row's clip."""
    return [path for medium in row.media for path in medium.frames or (medium.path,)][1:]


def _telling_depth(paths_by_id: Iterable[tuple[Any, str | None]]) -> int:
    """How many of a path's last parts it takes to tell apart the files of rows with one id."""
    clips, depth = {(str(name), path) for name, path in paths_by_id if path}, 1
    while len({(name, _tail(clip, depth)) for name, clip in clips}) < len(clips):
        depth += 1
    return depth


def _tail(path: str, depth: int) -> str:
    return "/".join(path.split("/")[-depth:])


def _keys(rows: Sequence[Question], clip_depth: int, depth: int, times_tell: bool, media_tell: bool) -> list[Hashable]:
    seen: Counter[Hashable] = Counter()
    keys: list[Hashable] = []
    for row in rows:
        # With an id, the clips may have moved to another folder.
        clip = row.clip if row.id is None or row.clip is None else _tail(row.clip, clip_depth)
        further = tuple(_tail(path, depth) for path in _further_paths(row)) if media_tell else ()
        shown = (clip, further, _stretches(row, media_tell) if times_tell else ())
        content = (str(row.id), row.kind, shown, comparable_question(row), "".join(row.truth.split()))
        seen[content] += 1
        keys.append((content, seen[content]))
    return keys


def _stretches(row: Question, media_tell: bool) -> Hashable:
    """They are the same whether or not a run trimmed the row."""
    times = [(medium.start, medium.end) if medium.is_stretch else row.times for medium in row.media if media_tell]
    return tuple((start or 0, end) for start, end in times or [row.times])
