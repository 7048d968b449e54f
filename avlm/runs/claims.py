"""The clips that an attempt must answer, and how ranks divide them by taking the next from one shared counter."""

import statistics
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from avlm.data.dataset import ClipRows
from avlm.media.paths import Media, file_sizes
from avlm.runs.crash_log import MAX_CRASHES

ROWS_LIKE_A_CLIP = 20  # encoding and prefilling a typical clip costs about as much as this many of its rows


class WorkList(BaseModel):
    """The clips left to answer. Rank 0 sends it to the others, since the journals are growing by then."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    clips: list[int | None]  # numbers in the dataset, in the order of claiming; None where only other runs have work
    answered: bytes  # one flag a row
    crashes: dict[int, int]
    is_resumed: bool = False
    bundle: int = 0  # the lists of one bundle are aligned, and share a counter

    @classmethod
    def plan(cls, groups: Sequence[ClipRows], answered: bytes, crashes: dict[int, int], is_resumed: bool) -> Self:
        """Clips that were in a crash first, while another loses least. Then costly ones, so the ranks end together."""
        rows_left = [sum(not answered[index] for index in group.indices) for group in groups]
        clips = [number for number, count in enumerate(rows_left) if count]
        # Size stands for length: opening every clip would take minutes.
        sizes = [size or 0 for size in file_sizes([groups[number].path for number in clips])]
        typical = statistics.median([size for size in sizes if size] or [1])
        weights = (ROWS_LIKE_A_CLIP * size / typical for size in sizes)
        cost = {number: rows_left[number] + weight for number, weight in zip(clips, weights, strict=True)}
        clips.sort(key=lambda number: (number not in crashes, -cost[number]))
        return cls(clips=[*clips], answered=answered, crashes=crashes, is_resumed=is_resumed)

    @property
    def own_clips(self) -> list[int]:
        return [number for number in self.clips if number is not None]

    def last_place(self) -> int:
        return max(place for place, number in enumerate(self.clips) if number is not None)

    def claim(self, place: int, groups: Sequence[ClipRows], whole_clips: bool) -> "Claim | None":
        """The work at that place in the list. With `whole_clips`, it includes rows that are answered already."""
        if (number := self.clips[place]) is None:
            return None
        indices = [index for index in groups[number].indices if whole_clips or not self.answered[index]]
        return Claim(number, groups[number].media, indices, self.crashes.get(number, 0))

    def pack(self) -> bytes:
        return zlib.compress(self.model_dump_json().encode())

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls.model_validate_json(zlib.decompress(packed))


class Claim(NamedTuple):
    """A clip that one rank has taken, with its rows."""

    number: int
    media: Media
    indices: Sequence[int]
    crashes: int


Lists = Sequence[tuple[WorkList, Sequence[ClipRows]]]  # of several runs, each with its dataset's groups


def share_crashes(lists: Lists, models: Sequence[Hashable]) -> list[WorkList]:
    """The lists with each other's counts, or a clip would use up the restarts once for each run.

    A clip that has crashed only one model may not be to blame. Other models then run it alone, but do run it.
    """
    counts: dict[Hashable, Counter[Hashable]] = {}  # by clip and model
    for (work, groups), model in zip(lists, models, strict=True):
        for clip, number in _numbers_by_clip(work, groups).items():
            if number in work.crashes:
                counts.setdefault(clip, Counter())[model] += work.crashes[number]

    def count(by_model: Counter[Hashable], model: Hashable) -> int:
        return by_model.total() if model in by_model or len(by_model) > 1 else min(by_model.total(), MAX_CRASHES - 1)

    shared = []
    for (work, groups), model in zip(lists, models, strict=True):
        numbers = _numbers_by_clip(work, groups)
        crashes = {numbers[clip]: count(by_model, model) for clip, by_model in counts.items() if clip in numbers}
        shared.append(work.model_copy(update={"crashes": crashes}))
    return shared


def align(lists: Lists, bundle: int) -> list[WorkList]:
    """The lists with every clip at one place in all of them, in the order in which they first have it."""
    numbers = [_numbers_by_clip(work, groups) for work, groups in lists]
    crashed = {clip for (work, _), own in zip(lists, numbers, strict=True) for clip in own if own[clip] in work.crashes}
    order = sorted(dict.fromkeys(clip for own in numbers for clip in own), key=lambda clip: clip not in crashed)
    return [
        work.model_copy(update={"clips": list(map(own.get, order)), "bundle": bundle})
        for (work, _), own in zip(lists, numbers, strict=True)
    ]


def _numbers_by_clip(work: WorkList, groups: Sequence[ClipRows]) -> dict[Hashable, int]:
    return {groups[number].media or number: number for number in work.own_clips}


class Tickets:
    """One replica's way to take the next place in a work list."""

    def __init__(self, places: int, add: Callable[[int], int], replicas: int) -> None:
        """`add` raises the counter that all replicas share, and gives its new value."""
        self._places, self._add, self._replicas = places, add, replicas
        self._last_ticket = self._taken = 0

    def next_place(self) -> int:
        return self._add(0)

    def share_of_the_rest(self) -> int:
        """How many places are left for each replica, rounded up."""
        return -(-max(0, self._places - self.next_place()) // self._replicas)

    def take(self, waiting: int, needed_now: bool) -> int | None:
        """`waiting` claims of this replica have not reached its engine yet."""
        left = self._places - self._last_ticket
        # Near the end, a slow rank must not sit on clips that a fast one would finish sooner.
        expected_share = left * (self._taken + 1) / (self._last_ticket + self._replicas)
        if left <= 0 or (self._replicas > 1 and not needed_now and waiting + 2 > expected_share):
            return None
        self._last_ticket = self._add(1)
        if self._last_ticket > self._places:
            return None
        self._taken += 1
        return self._last_ticket - 1
