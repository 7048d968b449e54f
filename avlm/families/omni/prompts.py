"""Nemotron Omni's prompts: the processor's very tokens, with a clip's thousands of them tokenised once."""

import re
import uuid
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.models.nemotron_h_omni import image_processing_nemotron_h_omni as image_rules
from transformers.video_utils import VideoMetadata

from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.data.rows import Row
from avlm.engine.jobs import Request, Tokens
from avlm.errors import RefusedError, RowError
from avlm.families.omni import names, placeholders, pruning
from avlm.families.omni.media_tensors import Tensors, together
from avlm.families.prompter import Prompt, Prompter, as_shown
from avlm.families.thinking import opens_thought
from avlm.media.clip import Clip

_MEDIA_MARK = uuid.uuid4().hex  # holds a medium's place while the chat template renders


def require_image_embedder(config: Any, clips: Sequence[Clip]) -> None:
    if getattr(config, names.FRAMES_AS_IMAGES, False) and any(clip.kind == "image" for clip in clips):
        raise RowError(
            "the row has an image, and an export of temporal size 1 has no image embedder; "
            "run the checkpoint that it was exported from"
        )


class OmniPrompter(Prompter):
    """The prompter that expands a clip's placeholders itself."""

    def __init__(self, spec: ModelSpec, model: Any, processor: Any, raw_frames: bool) -> None:
        """With `raw_frames`, resizing is left to the engine, which does it on the device."""
        super().__init__(spec, model, processor)
        self.stop_ids |= {self.tokenizer.eos_token_id}  # a generation config may name only the end of a document
        self.raw_frames, self._config = raw_frames, model.config
        self.frame_size = cache(self._frame_size)
        self.sampling_rate = self._sampling_rate(model)

    def _sampling_rate(self, model: Any) -> int | None:
        spec = self.spec
        if spec.view.include_audio and model.audio_tower is None and spec.is_set("include_audio"):
            warn(f"{spec.cite('include_audio')} has no effect: {self.why_deaf}", affects_scores=True)
        if not spec.view.include_audio or model.audio_tower is None:
            return None
        if spec.view.audio_sampling_rate != (rate := self.processor.feature_extractor.sampling_rate):
            raise RefusedError(f"{spec.cite('audio_sampling_rate')}, but the model's audio encoder takes {rate}")
        return spec.view.audio_sampling_rate

    def for_clips(self, *clips: Clip) -> "_OmniClips":
        require_image_embedder(self._config, self.shown(clips))
        return _OmniClips(self, clips)

    def image_size(self, height: int, width: int, images_in_row: int) -> tuple[int, int]:
        """What the image processor resizes such an image to."""
        own = self.processor.image_processor
        merge, least = round(1 / own.downsample_ratio), own.min_num_patches
        most = image_rules.get_num_patches_budget(images_in_row, merge, least, own.max_num_patches, own.max_model_len)
        rows, columns = image_rules.get_patch_grid_size(height, width, own.patch_size, merge, least, most)
        return rows * own.patch_size, columns * own.patch_size

    def _frame_size(self, height: int, width: int) -> tuple[int, int]:
        """What the video processor resizes such a frame to."""
        pixels = self.pixels(np.zeros((1, height, width, 3), dtype=np.uint8))
        return pixels.shape[-2], pixels.shape[-1]

    def pixels(self, frames: np.ndarray) -> torch.Tensor:
        video = torch.from_numpy(frames).permute(0, 3, 1, 2)
        options = {"input_data_format": "channels_first", "return_tensors": "pt"}
        return self.processor.video_processor(videos=[video], **options)["pixel_values_videos"]

    def render(self, row: Row, media: Sequence[str]) -> str:
        left, turns = iter(media), self.as_asked(row).turns
        messages = [{"role": turn.role, "content": self.as_text_turn(turn).content(left)} for turn in turns]
        return self.processor.apply_chat_template(messages, add_generation_prompt=True, **self.template_options)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, sanitize_control_tokens=True, verbose=False)["input_ids"]

    def encode_head(self, texts: Sequence[str], media: Sequence[str]) -> Tokens:
        """Each text, and then its medium.

        The tokenizer sees one placeholder for each run of them: it would take 20 ms for a clip's thousands.
        """
        processor, counts = self.processor, []

        def shortened(run: re.Match[str]) -> str:
            placeholder = run[1] or run[2]
            counts.append(len(run[0]) // len(placeholder))
            return placeholder

        runs = f"({re.escape(processor.image_token)})+|({re.escape(processor.audio_token)})+"
        head = "".join(text + re.sub(runs, shortened, medium) for text, medium in zip(texts, media, strict=True))
        tokens = np.array(self.encode(head), dtype=np.int64)
        places = np.flatnonzero(np.isin(tokens, [processor.image_token_id, processor.audio_token_id]))
        repeats = np.ones_like(tokens)
        repeats[places[len(places) - len(counts) :]] = counts
        return tokens.repeat(repeats)


class _Medium(NamedTuple):
    """A clip that is shown."""

    clip: Clip
    pictures: str  # as they are tokenised; empty if it has none
    sound: str
    tubelets: int  # 0 unless it is a video with frames


class _Head(NamedTuple):
    """A prompt up to the end of its last medium."""

    whole: Tokens
    pruned: Tokens
    pictures: list[slice]  # in the pruned


class _OmniClips:
    def __init__(self, prompter: OmniPrompter, clips: Sequence[Clip]) -> None:
        self._prompter, self._clips, self._shown = prompter, clips, prompter.shown(clips)
        self._images = [clip for clip in self._shown if clip.kind == "image"]
        self._media = [self._expand(clip) for clip in self._shown]
        self._heads: dict[tuple[str, ...], _Head] = {}
        view = prompter.spec.view
        self._pruning_rate = view.video_pruning_rate if any(medium.tubelets for medium in self._media) else 0
        # As the record shows them.
        self._placeholders = [placeholders.of_clip(clip, prompter.processor, view.single_line) for clip in self._shown]

    def _expand(self, clip: Clip) -> _Medium:
        prompter, processor = self._prompter, self._prompter.processor
        pictures, sound, tubelets = "", "", 0
        if clip.kind == "image":
            size = prompter.image_size(clip.frames.shape[1], clip.frames.shape[2], len(self._images))
            grid = np.array([size]) // processor.image_processor.patch_size
            pictures = processor.replace_image_token({"image_grid_hw": grid}, 0)
        elif len(clip.frames):
            tubelets = -(-len(clip.frames) // processor.video_temporal_patch_dim)
            pixels = torch.empty(1, tubelets, 1, *prompter.frame_size(*clip.frames.shape[1:3]), device="meta")
            video = {
                "pixel_values_videos": pixels,
                "num_frames": [len(clip.frames)],
                "video_metadata": [VideoMetadata(**prompter.video_metadata(clip))],
            }
            pictures = processor.replace_video_token(video, 0)
        if clip.sound is not None:
            count = max(1, processor._estimate_audio_num_embeddings(len(clip.sound)))
            sound = processor.replace_audio_token({"num_tokens": [count]}, 0)
        return _Medium(clip, pictures, sound, tubelets)

    @cached_property
    def media(self) -> Tensors:
        """Clips whose features are known need only their prompts, so these wait until they are asked for."""
        images, sounds, media = iter(self._image_tensors()), iter(self._sound_tensors()), []
        for medium in self._media:
            tensors = self._video_tensors(medium) if medium.tubelets else next(images) if medium.pictures else {}
            media.append(tensors | next(sounds) if medium.sound else tensors)
        return together(media)

    def _video_tensors(self, video: _Medium) -> Tensors:
        prompter = self._prompter
        if not prompter.raw_frames:
            return {"pixel_values_videos": prompter.pixels(video.clip.frames)}
        tensors = {"frames": torch.from_numpy(video.clip.frames)}
        if self._pruning_rate:
            tokens = prompter.encode_head([""], [video.pictures])
            places = np.flatnonzero(tokens == prompter.processor.image_token_id)
            tensors[pruning.SPAN] = torch.from_numpy(tokens[places[0] : places[-1] + 1])
        return tensors

    def _image_tensors(self) -> list[Tensors]:
        images = [torch.from_numpy(clip.frames) for clip in self._images]
        if self._prompter.raw_frames or not images:
            return [{"image": image} for image in images]
        options = {"input_data_format": "channels_first", "return_tensors": "pt"}
        made = self._prompter.processor.image_processor([image[0].permute(2, 0, 1) for image in images], **options)
        grids = made["image_grid_hw"]
        patches = made["pixel_values"].split(grids.prod(1).tolist())
        return [{"pixel_values": own, "image_grid_hw": grid[None]} for own, grid in zip(patches, grids, strict=True)]

    def _sound_tensors(self) -> list[Tensors]:
        """Padded to the longest, as the processor has them: that can change the last embedding of a shorter one."""
        if not (sounds := [clip.sound for clip in self._shown if clip.sound is not None]):
            return []
        processor = self._prompter.processor
        heard = processor.feature_extractor(sounds, sampling_rate=processor.audio_sampling_rate, return_tensors="pt")
        each = zip(heard["input_features"], heard["attention_mask"], strict=True)
        return [{"input_features": mel[None], "input_features_mask": mask[None]} for mel, mask in each]

    def prompt(self, row: Row) -> Prompt:
        prompter, row = self._prompter, as_shown(row, self._clips)
        *texts, after = prompter.render(row, self._in(row, [_MEDIA_MARK] * len(self._media))).split(_MEDIA_MARK)
        if len(texts) != len(self._media):
            raise RowError("the chat template dropped or repeated the turn that holds the clip")
        # A medium ends with a special token, where the tokenizer cuts the text anyway.
        if (before := tuple(texts)) not in self._heads:
            self._heads[before] = self._head(before)
        tail, thinks = np.array(prompter.encode(after), dtype=np.int64), opens_thought(after)
        request = self._request(row, self._heads[before], tail, thinks)
        return Prompt(request, row.messages(*self._in(row, self._placeholders)), thinks)

    def _in(self, row: Row, texts: list[str]) -> list[str]:
        return placeholders.in_row(row, self._shown, texts, self._prompter.spec.view.single_line)

    def _head(self, texts: Sequence[str]) -> _Head:
        prompter, processor = self._prompter, self._prompter.processor
        single_line = prompter.spec.view.single_line
        expanded = [placeholders.joined(medium.pictures, medium.sound, single_line) for medium in self._media]
        whole = prompter.encode_head(texts, expanded) if texts else np.empty(0, dtype=np.int64)
        pruned, pictures, start = whole, [], 0
        for medium in (medium for medium in self._media if medium.pictures):
            count = medium.pictures.count(processor.image_token)
            if medium.tubelets and self._pruning_rate:
                dropped = pruning.dropped_places(
                    self._places(pruned, start, count), medium.tubelets, self._pruning_rate
                )
                pruned, count = np.delete(pruned, dropped), count - len(dropped)
            places = self._places(pruned, start, count)
            start = places[-1] + 1
            pictures.append(slice(places[0], start))
        return _Head(whole, pruned, pictures)

    def _places(self, tokens: Tokens, start: int, count: int) -> Tokens:
        """Of the next so many picture placeholders."""
        return start + np.flatnonzero(tokens[start:] == self._prompter.processor.image_token_id)[:count]

    def _request(self, row: Row, head: _Head, tail: Tokens, thinks: bool) -> Request:
        """On any engine, it has as many tokens as the language model gets."""
        inputs = {}
        if self._pruning_rate and not self._prompter.raw_frames:
            whole = torch.from_numpy(np.concatenate([head.whole, tail]))[None]  # the plain engine prunes this itself
            inputs = {"input_ids": whole, "attention_mask": torch.ones_like(whole)}
        tokens = np.concatenate([head.pruned, tail])
        return self._prompter.request(row, tokens, len(head.pruned), head.pictures, opens_thought=thinks, **inputs)
