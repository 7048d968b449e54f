"""Tells which rows of different runs are the same question."""

from collections import Counter
from collections.abc import Hashable, Sequence

from avlm.evals.earlier_tool import comparable_question
from avlm.evals.record import Prediction


def row_keys(runs: Sequence[Sequence[Prediction]]) -> list[list[Hashable]]:
    """Neither a row's place nor its id is enough: samples differ, and ids may repeat, lack, or outlive an edit."""
    depth = max(map(_telling_depth, runs))
    return [_keys(rows, depth) for rows in runs]


def _telling_depth(rows: Sequence[Prediction]) -> int:
    """How many of a path's last parts it takes to tell apart the clips of rows with one id."""
    clips, depth = {(str(row.id), row.clip) for row in rows if row.id is not None and row.clip}, 1
    while len({(name, _tail(clip, depth)) for name, clip in clips}) < len(clips):
        depth += 1
    return depth


def _tail(path: str, depth: int) -> str:
    return "/".join(path.split("/")[-depth:])


def _keys(rows: Sequence[Prediction], depth: int) -> list[Hashable]:
    seen: Counter[Hashable] = Counter()
    keys: list[Hashable] = []
    for row in rows:
        # With an id, the clips may have moved to another folder.
        clip = row.clip if row.id is None or row.clip is None else _tail(row.clip, depth)
        content = (str(row.id), row.kind, clip, comparable_question(row), "".join(row.truth.split()))
        seen[content] += 1
        keys.append((content, seen[content]))
    return keys
