"""A block: clips that one replica claims, and that several runs then answer in turn, decoded and encoded once.

The first turn claims clips until what it holds for the others fills the budget, or it has no more of its own. A single
run has only that turn, and holds a clip only until its rows are saved.
"""

from collections.abc import Callable, Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from avlm.config import memory
from avlm.engine.jobs import Features
from avlm.errors import RowError
from avlm.media.clip import Clip, MediaOptions
from avlm.media.paths import Media
from avlm.media.pool import DecodePool
from avlm.runs.claims import Claim, Tickets

MAX_HELD_BYTES = 8 << 30
MIN_BLOCK_CLIPS = 32  # near the end: fewer would spend more time on changing weights than on answering


def held_bytes_budget(replicas_on_node: int) -> int:
    return min(MAX_HELD_BYTES, memory.total_bytes() // replicas_on_node // 8)


class Readers:
    """The decoders, and a thread for each. The threads last as long as the workers, which may end with them."""

    def __init__(self, workers: int, timeout: float, gpu: int | None, lanes: int | None) -> None:
        self.workers, self.pool = workers, DecodePool(workers, timeout, gpu, lanes)
        self.threads = ThreadPoolExecutor(self.pool.size, "feed")

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.pool.close()


class Viewer(NamedTuple):
    """All that decides what a run makes of a clip."""

    options: MediaOptions
    towers: Hashable  # None if its engine shares no features


@dataclass
class _Held:
    """A clip that later turns need. Its frames are dropped once their features are enough."""

    clips: list[Clip] | RowError  # one for each medium
    has_frames: bool = True
    features: dict[Hashable, Features] = field(default_factory=dict)  # by towers
    counted_bytes: int = 0

    def keep_for(self, towers: Collection[Hashable]) -> int:
        """Drops what turns with these towers don't need, and gives the bytes that stay."""
        self.features = {key: box for key, box in self.features.items() if box and key in towers}
        if isinstance(self.clips, RowError):
            return 0
        if self.has_frames and all(key in self.features for key in towers):
            self.clips, self.has_frames = [clip.without_pictures() for clip in self.clips], False
        frames = sum(clip.frames.nbytes for clip in self.clips) if self.has_frames else 0
        sound = sum(clip.sound.nbytes for clip in self.clips if clip.sound is not None)
        return frames + sound + sum(box.nbytes for box in self.features.values())


class Block:
    """The places in the work list that a replica has claimed, and what it holds of their clips."""

    def __init__(self, tickets: Tickets, budget: int, is_shared: bool) -> None:
        self.places: list[int] = []
        self.is_open = True  # until a turn has ended well
        self.held: dict[tuple[Media, MediaOptions], _Held] = {}
        self._tickets, self._budget = tickets, budget
        # Every clip claimed now is work for all later turns too, so no replica may take more than its share.
        self._limit = max(MIN_BLOCK_CLIPS, tickets.share_of_the_rest()) if is_shared else None
        self._bytes = self._clips_weighed = self._bytes_weighed = 0

    def grow(self, last_place: int, waiting: int, needed_now: bool) -> bool:
        """Claims one more place, if there is one and room for it. Clips on their way count as the mean of the rest."""
        expected = (len(self.places) + 1) * self._bytes_weighed / max(1, self._clips_weighed)
        if not self.is_open or len(self.places) == self._limit or expected > self._budget:
            return False
        if self.places and self.places[-1] >= last_place:  # the turn would not weigh the rest
            return False
        if (place := self._tickets.take(waiting, needed_now)) is not None:
            self.places.append(place)
        return place is not None

    def settle(self, key: tuple[Media, MediaOptions], towers: Collection[Hashable]) -> None:
        """Keeps what turns with these towers need of a clip. One that doesn't fit is decoded again."""
        if not (held := self.held.pop(key, None)):
            return
        self._bytes -= held.counted_bytes
        held.counted_bytes = held.keep_for(towers) if towers else 0
        self._clips_weighed += 1
        self._bytes_weighed += held.counted_bytes
        if towers and self._bytes + held.counted_bytes <= self._budget:
            self._bytes += held.counted_bytes
            self.held[key] = held


class Turn:
    """One run's way through a block."""

    def __init__(
        self,
        block: Block,
        readers: Readers,
        claim_at: Callable[[int], Claim | None],
        last_place: int,
        is_given_up: Callable[[], object],
        viewers: list[Viewer],
    ) -> None:
        """`viewers` are this turn's and then the later ones'."""
        self.readers, self.claims = readers, 0
        self._block, self._claim_at, self._is_given_up, self._next = block, claim_at, is_given_up, 0
        self._grow = partial(block.grow, last_place)
        (self._options, self._towers), *later = viewers
        self._later_towers = {towers for options, towers in later if options == self._options}

    def take(self, waiting: int, needed_now: bool) -> Claim | None:
        """`waiting` claims have not reached the engine yet."""
        places = self._block.places
        while not self._is_given_up() and (self._next < len(places) or self._grow(waiting, needed_now)):
            self._next += 1
            if claim := self._claim_at(places[self._next - 1]):
                self.claims += 1
                return claim
        return None

    def read(self, media: Media) -> tuple[list[Clip], Features | None]:
        """In a reader's thread. If the features are filled, the clips' frames may be blank."""
        held = self._block.held.get((media, self._options))
        if held is None:
            try:
                held = _Held([self.readers.pool.read(medium.path, self._options.showing(medium)) for medium in media])
            except RowError as error:
                held = _Held(error)
            self._block.held[media, self._options] = held
        if isinstance(held.clips, RowError):
            raise RowError(str(held.clips))
        if self._towers is not None and self._towers in self._later_towers:
            held.features.setdefault(self._towers, Features())
        features = held.features.get(self._towers)
        assert features or held.has_frames, "a clip's frames were dropped while a turn still needed them"
        return held.clips, features

    def release(self, claim: Claim) -> None:
        """Once the claim's rows are saved."""
        if claim.media:
            self._block.settle((claim.media, self._options), self._later_towers)
