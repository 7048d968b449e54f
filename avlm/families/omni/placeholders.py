"""The text that stands for a row's media in Nemotron Omni's prompt. The media stay where the row has them.

A clip is written as the playbooks train on it. They train on nothing else, so the rest is written as the published chat
template writes it. With `single_line` there are placeholders alone, as in NeMo AutoModel's own training.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from avlm.data.rows import Row
from avlm.media.clip import Clip


def of_clip(clip: Clip, processor: Any, single_line: bool) -> str:
    pictures = processor.image_token if clip.kind == "image" else processor.video_token
    return joined(
        pictures if len(clip.frames) else "", "" if clip.sound is None else processor.audio_token, single_line
    )


def joined(pictures: str, sound: str, single_line: bool) -> str:
    return ("" if single_line else "\n").join(filter(None, [pictures, sound]))


def in_row(row: Row, clips: Sequence[Clip], texts: Sequence[str], single_line: bool) -> list[str]:
    """Each clip's text, with what parts it from its neighbours."""
    if single_line:
        return list(texts)
    left = iter(clips)
    turns = ([None if isinstance(part, str) else next(left) for part in turn.parts] for turn in row.turns)
    around = [pair for parts in turns for pair in _around(parts)]
    return [before + text + after for text, (before, after) in zip(texts, around, strict=True)]


def _around(parts: list[Clip | None]) -> Iterator[tuple[str, str]]:
    """For each clip of a turn, whose texts are None."""
    clips, images = list(filter(None, parts)), 0
    if len(clips) == 1 and clips[0].kind == "video" and clips[0].sound is None:
        yield "", ""
        return
    for kind, neighbours in groupby(parts, key=lambda clip: clip and clip.kind):
        count = len(list(neighbours))
        if kind == "image" and count > 1:
            yield from ((f"<image {images + n}>", " " if n < count else "\n") for n in range(1, count + 1))
        elif kind:
            yield from [("", "\n")] * count
        images += count if kind == "image" else 0
