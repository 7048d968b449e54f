"""Qwen-VL's prompts, with each token's position in time, height and width."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from avlm.checkpoints.chat_templates import Template
from avlm.config.spec import ModelSpec
from avlm.families.stock.prompts import Encoded, VlmClips, VlmPrompter
from avlm.media.clip import Clip

_MEDIUM_END = "<|vision_end|>"


class QwenPrompter(VlmPrompter):
    """The prompter whose requests have the model's own 3-D positions."""

    gives_positions = True

    def __init__(self, spec: ModelSpec, model: Any, processor: Any, trained_template: Template | None = None) -> None:
        super().__init__(spec, model, processor, trained_template)
        self._get_rope_index = model.base_model.get_rope_index  # it reads no weights, and keeps nothing

    def for_clips(self, *clips: Clip) -> VlmClips:
        return _QwenClips(self, self._get_rope_index, list(map(self._at_least_one_patch_long, clips)))

    def _at_least_one_patch_long(self, clip: Clip) -> Clip:
        """Qwen3-VL's processor repeats the last frame to fill a patch, but refuses to if that is the first patch."""
        frames = self.processor.video_processor.temporal_patch_size
        if clip.kind != "video" or not 0 < len(clip.frames) < frames:
            return clip
        kept = np.arange(frames).clip(max=len(clip.frames) - 1)
        return replace(clip, frames=clip.frames[kept], ticks=[clip.steady_indices[frame] for frame in kept])


class _QwenClips(VlmClips):
    """Prompts whose thousands of placeholders are tokenised and placed once, for all the questions that follow them."""

    def __init__(self, prompter: VlmPrompter, get_rope_index: Any, clips: Sequence[Clip]) -> None:
        super().__init__(prompter, clips)
        self._get_rope_index = get_rope_index
        self._heads: dict[str, Encoded] = {}

    def encode(self, text: str, has_control_tokens: bool) -> Encoded:
        # A medium ends with a special token, where the tokenizer cuts the text anyway.
        before, end, after = text.rpartition(_MEDIUM_END)
        placeholders = (self._processor.image_token, self._processor.video_token)
        if has_control_tokens or not end or any(token in after for token in placeholders):
            return self._placed(super().encode(text, has_control_tokens))
        if before not in self._heads:
            self._heads[before] = self._placed(super().encode(before + end, has_control_tokens))
        return _followed_by(self._heads[before], self._prompter.tokenizer.encode(after, add_special_tokens=False))

    def _placed(self, encoded: Encoded) -> Encoded:
        tokens = torch.from_numpy(encoded.tokens)[None]
        positions, _ = self._get_rope_index(tokens, **encoded.token_inputs, **encoded.media)
        return encoded._replace(positions=positions)


def _followed_by(head: Encoded, text: list[int]) -> Encoded:
    """The head ends with a token of text, and text counts on by one in all three dimensions."""
    assert head.positions is not None
    return Encoded(
        np.concatenate([head.tokens, np.array(text, dtype=np.int64)]),
        {name: F.pad(types, (0, len(text))) for name, types in head.token_inputs.items()},
        head.media,
        torch.cat([head.positions, head.positions[..., -1:] + 1 + torch.arange(len(text))], dim=-1),
    )
