"""First-fit allocation of contiguous ranges of the KV pool."""

from bisect import bisect


class RangePool:
    def __init__(self, size: int) -> None:
        self._free = [range(size)]  # sorted, and never adjacent

    def fits(self, length: int) -> bool:
        return any(len(gap) >= length for gap in self._free)

    def take(self, length: int, headroom: int = 0) -> range:
        """A range with at least `headroom` free places after it. The caller has checked `fits`."""
        place, gap = next((place, gap) for place, gap in enumerate(self._free) if len(gap) >= length + headroom)
        self._free[place : place + 1] = [gap[length:]] if len(gap) > length else []
        return gap[:length]

    def give_back(self, taken: range) -> None:
        if not taken:
            return
        first = last = bisect(self._free, taken.start, key=lambda gap: gap.start)
        start, stop = taken.start, taken.stop
        if first > 0 and self._free[first - 1].stop == start:
            first -= 1
            start = self._free[first].start
        if last < len(self._free) and self._free[last].start == stop:
            stop = self._free[last].stop
            last += 1
        self._free[first:last] = [range(start, stop)]
