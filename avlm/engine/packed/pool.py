"""Who has which keys of the KV pool."""

from bisect import bisect


class RangePool:
    """First-fit allocation of contiguous ranges."""

    def __init__(self, size: int) -> None:
        self._gaps = [range(size)]  # sorted, and never adjacent
        self.free = size

    def fits(self, length: int) -> bool:
        return any(len(gap) >= length for gap in self._gaps)

    def take(self, length: int, headroom: int = 0) -> range:
        """A range with at least `headroom` free places after it. The caller has checked `fits`."""
        start = next(gap.start for gap in self._gaps if len(gap) >= length + headroom)
        return self._cut(range(start, start + length))

    def grown(self, taken: range, length: int) -> range | None:
        """A longer range in its stead: from the same start if it can be, and it may overlap the old one if not."""
        self.give_back(taken)
        if taken.start + length <= self._gaps[self._gap_at(taken.start)].stop:
            return self._cut(range(taken.start, taken.start + length))
        if self.fits(length):
            return self.take(length)
        self._cut(taken)
        return None

    def give_back(self, taken: range) -> None:
        if not taken:
            return
        first = last = self._gap_at(taken.start) + 1
        start, stop = taken.start, taken.stop
        if first > 0 and self._gaps[first - 1].stop == start:
            first -= 1
            start = self._gaps[first].start
        if last < len(self._gaps) and self._gaps[last].start == stop:
            stop = self._gaps[last].stop
            last += 1
        self._gaps[first:last] = [range(start, stop)]
        self.free += len(taken)

    def _gap_at(self, place: int) -> int:
        """The last that starts there or before."""
        return bisect(self._gaps, place, key=lambda gap: gap.start) - 1

    def _cut(self, wanted: range) -> range:
        gap = self._gaps[at := self._gap_at(wanted.start)]
        self._gaps[at : at + 1] = filter(None, [range(gap.start, wanted.start), range(wanted.stop, gap.stop)])
        self.free -= len(wanted)
        return wanted
