"""Clips as the arguments of a transformers processor."""

from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image

from avlm.media.clip import Clip


def real_times(clip: Clip) -> dict[str, Any]:
    """The total is of the source's frames, from which Qwen2.5-VL works out how far apart the chosen ones are."""
    indices = clip.steady_indices
    return {"total_num_frames": indices[-1] - indices[0] + 1, "fps": clip.fps, "frames_indices": indices}


def media_arguments(
    clips: Sequence[Clip], metadata_of: Callable[[Clip], dict[str, Any]] = real_times
) -> dict[str, Any]:
    """For one prompt. The frames are chosen already."""
    arguments: dict[str, Any] = {}
    if videos := [clip for clip in clips if clip.kind == "video"]:
        frames, metadata = [clip.frames for clip in videos], list(map(metadata_of, videos))
        arguments |= {"videos": [frames], "video_metadata": metadata, "do_sample_frames": False}
    if images := [Image.fromarray(clip.frames[0]) for clip in clips if clip.kind == "image"]:
        arguments["images"] = [images]
    return arguments
