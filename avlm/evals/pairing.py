"""Tells which rows of different runs are the same question."""

from collections import Counter
from collections.abc import Hashable, Iterable

from avlm.evals.predictions import Prediction


def row_keys(rows: Iterable[Prediction]) -> list[Hashable]:
    """Neither a row's place nor its id is enough: samples differ, and ids may repeat, lack, or outlive an edit."""
    seen: Counter[Hashable] = Counter()
    keys: list[Hashable] = []
    for row in rows:
        # With an id, the clips may have moved to another folder. Loaders join a question's parts differently.
        clip = row.clip if row.id is None or row.clip is None else row.clip.rpartition("/")[2]
        content = (str(row.id), row.kind, clip, "".join(row.question.split()), "".join(row.truth.split()))
        seen[content] += 1
        keys.append((content, seen[content]))
    return keys
