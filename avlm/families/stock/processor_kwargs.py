"""Refuses the `processor_kwargs` that a processor would ignore.

A processor accepts many keys that it never reads, so its own list of them won't do. It is tried on pictures of noise.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from transformers.processing_utils import TextKwargs

from avlm.config.keys import suggest
from avlm.config.spec import ModelSpec
from avlm.errors import RefusedError, describe
from avlm.families.stock.processing import media_arguments
from avlm.media.clip import Clip
from avlm.media.paths import Kind

_SECTIONS: dict[str, Kind] = {"videos_kwargs": "video", "images_kwargs": "image"}
_RESERVED = {
    "avlm chooses the frames; set video_fps": ("fps", "do_sample_frames", "video_metadata"),
    "avlm chooses the frames; set max_video_frames": ("num_frames", "max_frames", "min_frames"),
    "the model's weights fix it": ("patch_size", "temporal_patch_size", "merge_size"),
    "this loader gives a model no sound": ("audio", "audio_kwargs", "sampling_rate"),
    "avlm decides how prompts are tokenised and handed to the model": (
        *TextKwargs.__annotations__, "text", "images", "videos", "text_kwargs", "common_kwargs", "return_metadata",
        "device", "data_format", "input_data_format",
    ),
}  # fmt: skip
_FOR_LONG_CLIPS = ("cap_pixels_per_frame",)  # it may take hundreds of frames to show what these do
_PIXEL_LIMITS = ("min_pixels", "max_pixels")
_TRIAL_SIZES = ((32, 32), (720, 1280))  # a lower limit shows in the first, and an upper one in the second


def require_followed(spec: ModelSpec, processor: Any) -> None:
    """A key outside `images_kwargs` must change videos, or a limit on pixels could hold for images alone."""
    if not (kwargs := spec.view.processor_kwargs):
        return
    problem = f"{spec.cite('processor_kwargs')} can't be followed"
    keys, trial = list(_keys(kwargs)), _Trial(processor, kwargs)
    for section, key in keys:
        if reason := next((reason for reason, reserved in _RESERVED.items() if key in reserved), None):
            raise RefusedError(f"{problem}: {key} can't be set, as {reason}")
        if section and (accepted := trial.accepted(_SECTIONS[section])) and key not in accepted:
            raise RefusedError(f"{problem}: {trial.why_ignored(section, key)}")
    for section, kind in _SECTIONS.items():
        own = kwargs.get(section)
        if conflict := _conflict(kwargs | (own if isinstance(own, dict) else {}), trial.accepted(kind)):
            raise RefusedError(f"{problem}: {conflict}")
    try:
        trial.output("video", _TRIAL_SIZES[0], kwargs)  # also where no key is tried, as with an empty section
        ignored = [(section, key) for section, key in keys if not trial.follows(section, key)]
    except Exception as error:
        raise RefusedError(f"{problem}: the processor fails with it ({describe(error)})") from None
    if ignored:
        raise RefusedError(f"{problem}: {trial.why_ignored(*ignored[0])}")


def _conflict(given: Mapping[str, Any], accepted: set[str]) -> str | None:
    """Between limits on one kind's pixels. The trial can't see one that overrides only half of `size`."""
    limits = [key for key in _PIXEL_LIMITS if key in given and key in accepted]
    if limits and "size" in given:
        return f"{limits[0]} would override a part of size; give one of the two"
    if len(limits) == 2 and all(isinstance(given[key], int) for key in limits) and given[limits[0]] > given[limits[1]]:
        return "min_pixels is above max_pixels"
    return None


def _keys(kwargs: Mapping[str, Any]) -> Iterator[tuple[str | None, str]]:
    """Each with its section, if it is in one."""
    for key, value in kwargs.items():
        if key in _SECTIONS and isinstance(value, dict):
            yield from ((key, inner) for inner in value)
        else:
            yield None, key


class _Trial:
    """A processor with the user's keys, of which one at a time is changed."""

    def __init__(self, processor: Any, kwargs: Mapping[str, Any]) -> None:
        self._processor, self._kwargs = processor, kwargs

    def output(self, kind: Kind, size: tuple[int, int], kwargs: Mapping[str, Any]) -> dict[str, object]:
        frames = np.random.default_rng(0).integers(0, 256, (2, *size, 3), dtype=np.uint8)
        chat = [{"role": "user", "content": [{"type": kind}, {"type": "text", "text": "?"}]}]
        text, media = self._processor.apply_chat_template(chat), media_arguments([Clip(frames, [0, 1], 2, kind=kind)])
        inputs = self._processor(text=[text], return_tensors="pt", **media, **kwargs)
        return {name: (np.shape(value), np.asarray(value).tobytes()) for name, value in inputs.items()}

    def follows(self, section: str | None, key: str) -> bool:
        kind = _SECTIONS.get(section or "", "video")
        return (key in _FOR_LONG_CLIPS and key in self.accepted(kind)) or self._changes(kind, section, key)

    def why_ignored(self, section: str | None, key: str) -> str:
        kind = _SECTIONS.get(section or "", "video")
        problem = f"{key} changes nothing in this processor's {kind}s"
        if key in _PIXEL_LIMITS and key not in self.accepted(kind):
            size = getattr(self._processor, f"{kind}_processor").size
            own_edge = "longest_edge" if key == "max_pixels" else "shortest_edge"
            edges = ", ".join(
                f"{name}: {'N' if name == own_edge else value}" for name, value in dict(size).items() if value
            )
            problem += f". Their limit is N in {kind}s_kwargs: {{size: {{{edges}}}}}"
        elif key not in self.accepted(kind) and (meant := suggest(key, self.accepted(kind))):
            problem += f" (did you mean {meant}?)"
        if not section and key in self.accepted("image") - self.accepted("video"):
            problem += ". For images alone, put it under images_kwargs"
        return problem

    def accepted(self, kind: str) -> set[str]:
        part = getattr(self._processor, f"{kind}_processor", None)
        return set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))

    def _changes(self, kind: Kind, section: str | None, key: str) -> bool:
        """Whether another value, or none, gives other inputs. The user's may be the default, or a limit seldom met."""
        own = self._kwargs[section] if section else self._kwargs
        without = {name: value for name, value in own.items() if name != key}
        others = [without, *(without | {key: value} for value in _other_values(own[key]))]
        for size in _TRIAL_SIZES:
            given = self.output(kind, size, self._kwargs)
            for other in others:
                with suppress(Exception):  # a value that the processor refuses tells nothing
                    if self.output(kind, size, {**self._kwargs, section: other} if section else other) != given:
                        return True
        return False


def _other_values(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [type(value)(2), 2 * value]
    if isinstance(value, list):
        return [list(other) for other in zip(*map(_other_values, value), strict=False)]
    if isinstance(value, dict):
        return [dict(zip(value, other, strict=True)) for other in _other_values(list(value.values()))]
    return []
