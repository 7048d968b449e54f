"""Clips of every kind, and rows that show them."""

from dataclasses import replace

from avlm.data.rows import Row
from avlm.data.turns import make_turn
from avlm.media.paths import MediaRef
from tests.support.inputs import noise_clip


def image(seed, size=(48, 80)):
    return replace(noise_clip(seed, frames=1, size=size, seconds_of_sound=0), kind="image")


def sound(seed, seconds=0.7):
    return replace(unseen(noise_clip(seed, seconds_of_sound=seconds)), kind="sound")


def silent(clip):
    return replace(clip, sound=None)


def unseen(clip):
    """As `include_video: false` decodes it."""
    return replace(clip, frames=clip.frames[:0, :0, :0], frame_indices=[])


def clips_in(turns):
    return [part for parts in turns for part in parts if not isinstance(part, str)]


def row_of(turns, question="", index=0):
    """The user and the assistant take `turns`, which are lists of texts and clips. The question ends the last."""
    made = []
    for number, parts in enumerate([*turns[:-1], [*turns[-1], question]]):
        named = (part if isinstance(part, str) else MediaRef("file", part.kind) for part in parts)
        made.append(make_turn("assistant" if number % 2 else "user", *named))
    return Row(index, {}, tuple(made))
