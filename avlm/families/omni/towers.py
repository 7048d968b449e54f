"""Omni's vision and audio towers, driven so that the host never waits for them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from avlm.engine.devices import upload_frames
from avlm.engine.jobs import Tokens
from avlm.engine.kernels import kernels_for
from avlm.engine.side_stream import Pending, SideStream
from avlm.families.omni import pruning
from avlm.families.omni.hearing import Hearing
from avlm.families.omni.media_tensors import Tensors, apart, sound_tokens
from avlm.families.omni.prompts import OmniPrompter
from avlm.families.omni.vision import patch_features

FRAMES_AT_ONCE = 8  # full-size frames are large in float32


class _Form(NamedTuple):
    """What a processor does to pictures, besides resizing them."""

    patch_size: int
    temporal_size: int
    mean: torch.Tensor
    std: torch.Tensor


class OmniEncoder:
    """The two towers. They take `frames` or an `image` as decoded (uint8, channels last), and the processor's mel."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._side, self._hearing = SideStream(model.device), Hearing(model)

    def see_as(self, prompter: OmniPrompter) -> None:
        """Takes the picture sizes, normalisation and pruning rate of a run. It comes before any `encode`."""
        video, image = prompter.processor.video_processor, prompter.processor.image_processor
        self._frame_size, self._image_size = prompter.frame_size, prompter.image_size
        self._pruning_rate = prompter.spec.view.video_pruning_rate
        statistics = [video.norm_mean, video.norm_std, image.image_mean, image.image_std]
        video_statistics, image_statistics = torch.tensor(statistics, device=self._model.device).view(2, 2, 1, 3, 1, 1)
        self._video = _Form(video.patch_size, video.temporal_patch_size, *video_statistics)
        self._image = _Form(image.patch_size, 1, *image_statistics)

    def read_weights(self) -> None:
        self._hearing.read_weights()
        self._side.catch_up()

    def is_placeholder(self, tokens: Tokens, pictures: Sequence[slice]) -> npt.NDArray[np.bool_]:
        marked = (tokens == self._model.image_token_id) | (tokens == self._model.audio_token_id)
        for span in pictures if self._pruning_rate else ():
            marked[span] = True
        return marked

    def encode(self, media: Mapping[str, torch.Tensor], patch_budget: int) -> Pending:
        """One embedding for each placeholder of a prompt: medium by medium, and a clip's pictures before its sound."""
        each = apart(media)
        images = sum("image" in medium for medium in each)
        pixels = [self._start_pixels(medium, images, patch_budget) for medium in each]
        pixels[0] = chain(list(islice(pixels[0], 1)), pixels[0])  # later chunks wait, to bound their memory
        sounds = [
            self._side.start(self._hear, medium["input_features"], medium["input_features_mask"])
            if "input_features" in medium
            else None
            for medium in each
        ]

        def finish() -> torch.Tensor:
            embeddings = []
            for medium, chunks, heard in zip(each, pixels, sounds, strict=True):
                if "image" in medium:
                    embeddings += [self._see(image(), self._image)[0] for image in chunks]
                if "frames" in medium:
                    embeddings.append(self._watch(chunks, medium))
                if heard:
                    embeddings.append(heard())
            return torch.cat(embeddings)

        return finish

    def _start_pixels(self, medium: Tensors, images: int, patch_budget: int) -> Iterator[Pending]:
        """Each chunk is started when it is asked for."""
        if (image := medium.get("image")) is not None:
            height, width = self._image_size(image.shape[1], image.shape[2], images)
            yield self._side.start(self._pixels, image, height, width, self._image)
        if (frames := medium.get("frames")) is not None:
            height, width = self._frame_size(*frames.shape[1:3])
            tubelets_at_once = max(1, patch_budget * self._video.patch_size**2 // (height * width))
            for chunk in frames.split(tubelets_at_once * self._video.temporal_size):
                yield self._side.start(self._pixels, chunk, height, width, self._video)

    def _watch(self, chunks: Iterator[Pending], medium: Tensors) -> torch.Tensor:
        video = torch.cat([self._see(tubelets(), self._video) for tubelets in chunks])
        if not self._pruning_rate:
            return video.flatten(0, 1)
        embed, placeholder = self._model.get_input_embeddings(), self._model.image_token_id
        return pruning.pruned_span(video, medium[pruning.SPAN], embed, placeholder, self._pruning_rate)

    def _see(self, pixels: torch.Tensor, form: _Form) -> torch.Tensor:
        """Of (tubelets or images, tokens, width)."""
        seen = patch_features(self._model.vision_model, kernels_for(pixels.device), pixels, form is self._image)
        return self._model.project_vision_features(seen, *(side // form.patch_size for side in pixels.shape[2:]))

    def _hear(self, mel: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The mask lies on the host, so counting waits for nothing."""
        return self._hearing.embed(mel, mask)[: sound_tokens(mask, self._model.audio_tower.config.subsampling_factor)]

    def _pixels(self, frames: torch.Tensor, height: int, width: int, form: _Form) -> torch.Tensor:
        """The processor's pixels. It can't run on a GPU itself, and takes 0.9 s a clip on a CPU core."""
        resized, device = [], self._model.device
        for few in frames.split(FRAMES_AT_ONCE):
            pixels = kernels_for(device).resize(upload_frames(few, device), height, width)
            resized.append(((pixels / 255 - form.mean) / form.std).to(self._model.dtype).contiguous())
        resized += [resized[-1][-1:]] * (-len(frames) % form.temporal_size)
        return torch.cat(resized).view(-1, form.temporal_size * 3, height, width)
