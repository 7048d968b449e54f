"""Clips of every kind, and rows that show them."""

from dataclasses import replace

from PIL import Image

from avlm.data.rows import Row
from avlm.data.turns import make_turn
from avlm.media.paths import MediaRef
from tests.support.inputs import noise_clip, write_clip, write_rows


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


def write_rows_of_every_kind(folder):
    """Two questions each about an image, sound alone, and two cameras of different lengths with two images."""
    write_clip(folder / "left.mp4", frames=20)
    write_clip(folder / "right.mp4", frames=12, seed=1)
    Image.fromarray(image(1).frames[0]).save(folder / "wide.png")
    Image.fromarray(image(2, size=(80, 64)).frames[0]).save(folder / "tall.png")
    shown = [
        [("image", "wide.png")],
        [("audio", "left.mp4")],
        [("video", "left.mp4"), ("image", "wide.png"), ("image", "tall.png"), ("video", "right.mp4")],
    ]
    contents = [
        [*({"type": kind, "path": path} for kind, path in media), {"type": "text", "text": question}]
        for media in shown
        for question in ("Who?", "In or out?")
    ]
    return write_rows(folder / "media.jsonl", [{"conversation": [{"role": "user", "content": c}]} for c in contents])
