"""Which rows of a file a sample limit keeps."""

import random
from collections.abc import Sequence


def select_rows(count: int, limit: int | None, seed: int) -> Sequence[int]:
    """Row numbers in file order: the first `limit` for a negative seed, else a seeded sample."""
    if limit is None or not 0 < limit < count:
        return range(count)
    return range(limit) if seed < 0 else sorted(random.Random(seed).sample(range(count), limit))
