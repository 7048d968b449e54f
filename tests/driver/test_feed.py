"""How many clips the feed holds: within its share of the host's memory, and known to the decoders."""

import weakref
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from avlm.driver import answers, feed
from avlm.engine.jobs import Outcome, Request, Sampling
from avlm.media.clip import Clip
from avlm.media.paths import MediaRef
from avlm.runs.claims import Claim
from avlm.runs.summary import Phases

CLIPS, DECODERS, CLIP_BYTES = 12, 2, 300
MEDIA = (MediaRef("clip.mp4"),)


class InstantTurn:
    """Each clip has two rows, and is ready as soon as it is claimed."""

    def __init__(self, frame_bytes):
        self.claims, self._frames = 0, np.zeros((1, 1, frame_bytes // 3, 3), np.uint8)
        self.stock = []
        self.readers = SimpleNamespace(pool=SimpleNamespace(size=DECODERS, note_stock=self.stock.append), threads=self)

    def submit(self, work, claim):
        (future := Future()).set_result(work(claim))
        return future

    def take(self, waiting, needed_now):
        if (number := self.claims) == CLIPS:
            return None
        self.claims += 1
        return Claim(number, MEDIA, [2 * number, 2 * number + 1], crashes=0)

    def read(self, path):
        return [Clip(self._frames, [0], 1.0)], None

    def release(self, claim):
        pass


@pytest.fixture(params=[(CLIP_BYTES, 3), (3, CLIP_BYTES)], ids=["large frames", "large tensors"])
def start(request, monkeypatch):
    frame_bytes, tensor_bytes = request.param
    for module in (feed, answers):
        monkeypatch.setattr(module, "make_record", lambda row, *_, error=None: (row.index, error))
    dataset = SimpleNamespace(row=lambda index: SimpleNamespace(index=index, problem=None, media=MEDIA))
    prompter = MagicMock()
    prompter.spec.execution.reproducible, prompter.spec.sampling.samples = False, 2
    prompter.for_clips.return_value = SimpleNamespace(
        prompt=lambda row: (Request(row.index, np.ones(1), 0, Sampling(1), bool), [], False),
        media={"pixels": torch.zeros(tensor_bytes, dtype=torch.uint8)},
    )

    def start(budget):
        turn, saved = InstantTurn(frame_bytes), []
        return feed.ClipFeed(turn, saved.append, MagicMock(), dataset, prompter, Phases(), budget), turn, saved

    return start


@pytest.mark.parametrize(("budget", "most_clips"), [(1, 1), (3 * CLIP_BYTES, 3), (1 << 30, CLIPS)])
def test_clips_stop_joining_when_they_fill_the_budget_and_no_row_is_lost(start, budget, most_clips):
    clips, _, saved = start(budget)
    keys, clips_in_engine = deque(), []
    while (job := clips.take(wait=not keys)) or keys:
        if job:
            keys.extend(request.key for request in job.requests)
            clips_in_engine.append(len({row // 2 for row, _ in keys}))
        else:
            clips.finish(Outcome(keys.popleft(), [1], "stop"))
    assert clips_in_engine == [min(count + 1, most_clips) for count in range(CLIPS)]
    assert saved == [(index, None) for index in range(2 * CLIPS)]


def test_the_look_ahead_shrinks_to_one_clip_a_decoder_as_the_budget_fills(start):
    clips, turn, _ = start(5 * CLIP_BYTES)
    ahead = []
    while clips.take(wait=False):
        ahead.append(turn.claims - len(ahead) - 1)
    assert ahead == [2 * DECODERS, 2 * DECODERS, 2 * DECODERS, DECODERS + 1, DECODERS]


def test_the_pool_hears_of_each_clip_that_gets_ready_or_leaves(start):
    clips, turn, _ = start(1 << 30)
    while clips.take(wait=False):
        pass
    assert turn.stock == [1, 2, 1, 2, 3, 4, *[3, 4] * (CLIPS - 5), 3, 2, 1, 0]


def test_a_feed_that_is_closed_early_is_freed_at_once_and_leaves_no_stock(start):
    clips, turn, _ = start(1 << 30)
    turn.submit = lambda work, claim: Future()
    assert clips.take(wait=False) is None
    clips.close()
    held = weakref.ref(clips)
    del clips
    assert (held(), turn.stock) == (None, [0])
