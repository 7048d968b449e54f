"""The clips that an attempt must answer, and how ranks divide them by taking the next from one shared counter."""

import statistics
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from avlm.data.dataset import ClipRows
from avlm.media.paths import file_sizes

ROWS_LIKE_A_CLIP = 20  # encoding and prefilling a typical clip costs about as much as this many of its rows


class WorkList(BaseModel):
    """The clips left to answer. Rank 0 sends it to the others, since the journals are growing by then."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    clips: list[int]  # numbers in the dataset, in the order of claiming
    answered: bytes  # one flag a row
    crashes: dict[int, int]
    is_resumed: bool = False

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
        return cls(clips=clips, answered=answered, crashes=crashes, is_resumed=is_resumed)

    def pack(self) -> bytes:
        return zlib.compress(self.model_dump_json().encode())

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls.model_validate_json(zlib.decompress(packed))


class Claim(NamedTuple):
    """A clip that one rank has taken, with its rows."""

    number: int
    path: str | None
    indices: Sequence[int]
    crashes: int


class Claims:
    """One rank's way to take the next clip of the work list."""

    def __init__(
        self, work: WorkList, groups: Sequence[ClipRows], next_ticket: Callable[[], int], ranks: int, whole_clips: bool
    ) -> None:
        """`next_ticket` counts from 1 over all ranks. With `whole_clips`, a claim includes rows already answered."""
        self._work, self._groups, self._next_ticket = work, groups, next_ticket
        self._ranks, self._whole_clips = ranks, whole_clips
        self._last_ticket = 0
        self.count = 0

    def take(self, waiting: int, needed_now: bool) -> Claim | None:
        """`waiting` claims of this rank have not reached its engine yet."""
        left = len(self._work.clips) - self._last_ticket
        # Near the end, a slow rank must not sit on clips that a fast one would finish sooner.
        expected_share = left * (self.count + 1) / (self._last_ticket + self._ranks)
        if left <= 0 or (self._ranks > 1 and not needed_now and waiting + 2 > expected_share):
            return None
        self._last_ticket = self._next_ticket()
        if self._last_ticket > len(self._work.clips):
            return None
        self.count += 1
        number = self._work.clips[self._last_ticket - 1]
        path, indices = self._groups[number].path, self._groups[number].indices
        if not self._whole_clips:
            indices = [index for index in indices if not self._work.answered[index]]
        return Claim(number, path, indices, self._work.crashes.get(number, 0))
