"""Nemotron Omni's prompts: the processor's very tokens, with a clip's thousands of them tokenised once."""

import re
import uuid
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from transformers.video_utils import VideoMetadata

from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.data.rows import Row
from avlm.engine.jobs import Request, Tokens
from avlm.errors import RefusedError, RowError
from avlm.families.omni import pruning
from avlm.families.prompter import Prompt, Prompter, opens_thought
from avlm.media.clip import Clip

_MEDIA_MARK = uuid.uuid4().hex  # holds the media's place while the chat template renders


class OmniPrompter(Prompter):
    """The prompter that expands a clip's placeholders itself."""

    def __init__(self, spec: ModelSpec, model: Any, processor: Any, raw_frames: bool) -> None:
        """With `raw_frames`, resizing is left to the engine, which does it on the device."""
        super().__init__(spec, model, processor)
        self.stop_ids |= {self.tokenizer.eos_token_id}  # a generation config may name only the end of a document
        self.raw_frames = raw_frames
        self.frame_size = cache(self._frame_size)
        self.sampling_rate = self._sampling_rate(model)

    def _sampling_rate(self, model: Any) -> int | None:
        spec = self.spec
        if spec.view.include_audio and model.audio_tower is None and spec.is_set("include_audio"):
            warn(f"{spec.cite('include_audio')} has no effect: this model has no audio tower", affects_scores=True)
        if not spec.view.include_audio or model.audio_tower is None:
            return None
        if spec.view.audio_sampling_rate != (rate := self.processor.feature_extractor.sampling_rate):
            raise RefusedError(f"{spec.cite('audio_sampling_rate')}, but the model's audio encoder takes {rate}")
        return spec.view.audio_sampling_rate

    def for_clips(self, *clips: Clip) -> "_OmniClip":
        return _OmniClip(self, clips[0] if clips else None)

    def _frame_size(self, height: int, width: int) -> tuple[int, int]:
        """What the video processor resizes such a frame to."""
        pixels = self.pixels(np.zeros((1, height, width, 3), dtype=np.uint8))
        return pixels.shape[-2], pixels.shape[-1]

    def pixels(self, frames: np.ndarray) -> torch.Tensor:
        video = torch.from_numpy(frames).permute(0, 3, 1, 2)
        options = {"input_data_format": "channels_first", "return_tensors": "pt"}
        return self.processor.video_processor(videos=[video], **options)["pixel_values_videos"]

    def render(self, row: Row, after_media: str) -> str:
        media = _MEDIA_MARK + after_media
        messages = [{"role": turn.role, "content": self.as_text_turn(turn).content([media])} for turn in row.turns]
        return self.processor.apply_chat_template(messages, add_generation_prompt=True, **self.template_options)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, sanitize_control_tokens=True, verbose=False)["input_ids"]

    def encode_head(self, before: str, media: str) -> np.ndarray:
        """The tokenizer sees one placeholder for each run of them: it would take 20 ms for a clip's thousands."""
        processor, counts = self.processor, []

        def shortened(run: re.Match[str]) -> str:
            placeholder = run[1] or run[2]
            counts.append(len(run[0]) // len(placeholder))
            return placeholder

        runs = f"({re.escape(processor.image_token)})+|({re.escape(processor.audio_token)})+"
        tokens = np.array(self.encode(before + re.sub(runs, shortened, media)), dtype=np.int64)
        places = np.flatnonzero(np.isin(tokens, [processor.image_token_id, processor.audio_token_id]))
        repeats = np.ones_like(tokens)
        repeats[places[len(places) - len(counts) :]] = counts
        return tokens.repeat(repeats)


class _OmniClip:
    def __init__(self, prompter: OmniPrompter, clip: Clip | None) -> None:
        self._prompter, self._clip = prompter, clip
        self._heads: dict[str, np.ndarray] = {}
        self._tubelets = 0
        self._pruning_rate = prompter.spec.view.video_pruning_rate if clip else 0
        # The media as the record shows it, as it is tokenised, and what parts it from the question.
        self._shown = self._expanded = self._after = ""
        if clip is not None:
            self._add_video(clip)
            if clip.sound is not None:
                self._add_sound(clip.sound)

    @cached_property
    def media(self) -> dict[str, torch.Tensor]:
        """A clip whose features are known needs only its prompts, so these wait until they are asked for."""
        prompter, processor, clip = self._prompter, self._prompter.processor, self._clip
        if clip is None:
            return {}
        if prompter.raw_frames:
            media = {"frames": torch.from_numpy(clip.frames)}
            if self._pruning_rate:
                tokens = prompter.encode_head("", self._expanded)
                media[pruning.SPAN] = torch.from_numpy(tokens[pruning.video_span(tokens, processor.image_token_id)])
        else:
            media = {"pixel_values_videos": prompter.pixels(clip.frames)}
        if clip.sound is not None:
            rate = processor.audio_sampling_rate
            heard = processor.feature_extractor([clip.sound], sampling_rate=rate, return_tensors="pt")
            media |= {"input_features": heard["input_features"], "input_features_mask": heard["attention_mask"]}
        return media

    def _add_video(self, clip: Clip) -> None:
        prompter, processor = self._prompter, self._prompter.processor
        self._tubelets = -(-len(clip.frames) // processor.video_temporal_patch_dim)
        pixels = torch.empty(1, self._tubelets, 1, *prompter.frame_size(*clip.frames.shape[1:3]), device="meta")
        video = {
            "pixel_values_videos": pixels,
            "num_frames": [len(clip.frames)],
            "video_metadata": [VideoMetadata(**prompter.video_metadata(clip))],
        }
        self._shown, self._expanded = processor.video_token, processor.replace_video_token(video, 0)

    def _add_sound(self, sound: np.ndarray) -> None:
        processor = self._prompter.processor
        placeholders = max(1, processor._estimate_audio_num_embeddings(len(sound)))
        self._after = "" if self._prompter.spec.view.single_line else "\n"
        self._shown += self._after + processor.audio_token
        self._expanded += self._after + processor.replace_audio_token({"num_tokens": [placeholders]}, 0)

    def prompt(self, row: Row) -> Prompt:
        prompter = self._prompter
        before, mark, after = prompter.render(row, self._after).rpartition(_MEDIA_MARK)
        if self._clip is not None and (not mark or _MEDIA_MARK in before):
            raise RowError("the chat template dropped or repeated the turn that holds the clip")
        # The media ends with a special token, where the tokenizer cuts the text anyway.
        if before not in self._heads:
            self._heads[before] = prompter.encode_head(before, self._expanded)
        head = self._heads[before]
        tokens = np.concatenate([head, np.array(prompter.encode(after), dtype=np.int64)])
        request = self._request(row, tokens, len(head))
        return Prompt(request, row.messages(self._shown + self._after), opens_thought(after))

    def _request(self, row: Row, tokens: Tokens, media_end: int) -> Request:
        """On any engine, it has as many tokens as the language model gets."""
        prompter = self._prompter
        if not self._pruning_rate:
            return prompter.request(row, tokens, media_end)
        kept = pruning.shortened_prompt(tokens, prompter.processor.image_token_id, self._tubelets, self._pruning_rate)
        whole = torch.from_numpy(tokens)[None]  # transformers takes this in its place, and prunes it itself
        inputs = {} if prompter.raw_frames else {"input_ids": whole, "attention_mask": torch.ones_like(whole)}
        return prompter.request(row, kept, media_end - len(tokens) + len(kept), **inputs)
