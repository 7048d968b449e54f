"""Omni's vision and audio towers, driven so that the host never waits for them."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from avlm.engine.devices import upload_frames
from avlm.engine.jobs import Tokens
from avlm.engine.kernels import kernels_for
from avlm.engine.side_stream import Pending, SideStream
from avlm.families.omni import pruning
from avlm.families.omni.hearing import Hearing
from avlm.families.omni.prompts import OmniPrompter
from avlm.families.omni.vision import patch_features

FRAMES_AT_ONCE = 8  # full-size frames are large in float32


class OmniEncoder:
    """The two towers. They take `frames` as decoded (uint8, channels last) and the processor's mel features."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._side, self._hearing = SideStream(model.device), Hearing(model)

    def see_as(self, prompter: OmniPrompter) -> None:
        """Takes the frame size, normalisation and pruning rate of a run. It comes before any `encode`."""
        video_processor = prompter.processor.video_processor
        self._frame_size = prompter.frame_size
        self._pruning_rate = prompter.spec.view.video_pruning_rate
        self._temporal_size = video_processor.temporal_patch_size
        self._patch_size = video_processor.patch_size
        statistics = torch.tensor([video_processor.norm_mean, video_processor.norm_std], device=self._model.device)
        self._mean, self._std = statistics.view(2, 1, 3, 1, 1)

    def read_weights(self) -> None:
        self._hearing.read_weights()
        self._side.catch_up()

    def is_placeholder(self, tokens: Tokens) -> npt.NDArray[np.bool_]:
        marked = (tokens == self._model.image_token_id) | (tokens == self._model.audio_token_id)
        if self._pruning_rate:
            marked[pruning.video_span(tokens, self._model.image_token_id)] = True
        return marked

    def encode(self, media: Mapping[str, torch.Tensor], patch_budget: int) -> Pending:
        """One embedding for each placeholder of a prompt, where video comes before audio."""
        height, width = self._frame_size(*media["frames"].shape[1:3])
        tubelets_at_once = max(1, patch_budget * self._patch_size**2 // (height * width))
        chunks = media["frames"].split(tubelets_at_once * self._temporal_size)
        pixels = (self._side.start(self._tubelets, chunk, height, width) for chunk in chunks)
        first, sound = next(pixels), []  # a long clip's later chunks wait, to bound their memory
        if "input_features" in media:
            sound.append(self._side.start(self._hearing.embed, media["input_features"], media["input_features_mask"]))

        def finish() -> torch.Tensor:
            video = torch.cat([self._see(tubelets()) for tubelets in chain([first], pixels)])
            if self._pruning_rate:
                embed, placeholder = self._model.get_input_embeddings(), self._model.image_token_id
                video = pruning.pruned_span(video, media[pruning.SPAN], embed, placeholder, self._pruning_rate)
            return torch.cat([video.flatten(0, -2), *(heard() for heard in sound)])

        return finish

    def _see(self, tubelets: torch.Tensor) -> torch.Tensor:
        """Of (tubelets, tokens, width)."""
        seen = patch_features(self._model.vision_model, kernels_for(tubelets.device), tubelets)
        return self._model.project_vision_features(seen, *(side // self._patch_size for side in tubelets.shape[2:]))

    def _tubelets(self, frames: torch.Tensor, height: int, width: int) -> torch.Tensor:
        """The video processor's pixels. It can't run on a GPU itself, and takes 0.9 s a clip on a CPU core."""
        resized, device = [], self._model.device
        for few in frames.split(FRAMES_AT_ONCE):
            pixels = kernels_for(device).resize(upload_frames(few, device), height, width)
            resized.append(((pixels / 255 - self._mean) / self._std).to(self._model.dtype).contiguous())
        resized += [resized[-1][-1:]] * (-len(frames) % self._temporal_size)
        return torch.cat(resized).view(-1, self._temporal_size * 3, height, width)
