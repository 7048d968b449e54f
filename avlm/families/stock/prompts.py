"""Prompts for any transformers video model, built by its own processor and chat template."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from avlm.checkpoints.chat_templates import Template
from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.data.rows import Row
from avlm.data.turns import Turn
from avlm.engine.jobs import Tokens
from avlm.errors import RefusedError, RowError
from avlm.families.prompter import Prompt, Prompter, as_shown
from avlm.families.stock.processing import media_arguments, real_times
from avlm.families.stock.processor_kwargs import require_followed
from avlm.families.thinking import opens_thought
from avlm.media.clip import Clip
from avlm.media.paths import MediaRef

_TOKEN_INPUTS = ("token_type_ids", "mm_token_type_ids")
_SECONDS = "second_per_grid_ts"


class Encoded(NamedTuple):
    """A prompt as the model takes it."""

    tokens: Tokens
    token_inputs: dict[str, torch.Tensor]
    media: dict[str, torch.Tensor]
    positions: torch.Tensor | None = None


class VlmPrompter(Prompter):
    """The prompter for any of transformers' video processors."""

    gives_positions = False  # whether its requests have them

    def __init__(self, spec: ModelSpec, model: Any, processor: Any, trained_template: Template | None = None) -> None:
        if getattr(processor, "video_processor", None) is None:
            raise RefusedError(f"{spec.cite('model_path')} has no video processor, so it can't be shown a clip")
        if not spec.view.include_video_metadata:
            raise RefusedError(f"{spec.cite('include_video_metadata')}, but this processor would invent times")
        super().__init__(spec, model, processor)
        require_followed(spec, processor)
        self.why_deaf = f"{spec.weights.model_name} gives a model no sound"
        if trained_template:  # SmolVLM's processor takes a built-in one for a video, unless it is handed another
            self.template_options["chat_template"] = trained_template.text
        for key in ("include_audio", "audio_sampling_rate", "single_line"):
            if spec.is_set(key) and spec.value(key):
                warn(f"{spec.cite(key)} has no effect: {self.why_deaf}", affects_scores=True)
        if spec.continues_format_1 and model.config.model_type == "qwen2_5_vl":
            warn("this run goes on as it began, with frames timed as if none were skipped", affects_scores=True)

    def video_metadata(self, clip: Clip) -> dict[str, Any]:
        return super().video_metadata(clip) if self.spec.continues_format_1 else real_times(clip)

    def for_clips(self, *clips: Clip) -> "VlmClips":
        if getattr(self.processor, "image_processor", None) is None and "image" in _kinds(self.shown(clips)):
            raise RowError(f"the row has an image, and {self.spec.cite('model_path')} has no image processor")
        return VlmClips(self, clips)


def _kinds(clips: Sequence[Clip]) -> list[str]:
    return [clip.kind for clip in clips]


class _OncePerClip:
    """An image or video processor that works for the first question, and repeats its results for the others."""

    def __init__(self, part: Any) -> None:
        self._part = part
        self._results: list[Any] = []
        self.calls = 0  # for this question. A processor may make one for each medium

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.calls == len(self._results):
            self._results.append(self._part(*args, **kwargs))
        self.calls += 1
        return self._results[self.calls - 1].copy()


class VlmClips:
    """The prompts of rows that show the same media, whose pictures are processed once."""

    def __init__(self, prompter: VlmPrompter, clips: Sequence[Clip]) -> None:
        self._prompter, self._clips, self._shown = prompter, clips, prompter.shown(clips)
        self._processor = copy.copy(prompter.processor)
        self._parts = {
            kind: _OncePerClip(getattr(self._processor, f"{kind}_processor")) for kind in _kinds(self._shown)
        }
        for kind, part in self._parts.items():
            setattr(self._processor, f"{kind}_processor", part)
        self.media: dict[str, torch.Tensor] = {}

    def prompt(self, row: Row) -> Prompt:
        prompter, row = self._prompter, as_shown(row, self._clips)
        asked = list(prompter.as_asked(row).turns)
        turns = [prompter.as_text_turn(turn) for turn in asked]
        text = self._render(turns)
        self._require_as_written(turns, text)
        tokens, token_inputs, media, positions = self.encode(text, has_control_tokens=turns != asked)
        placeholders = np.flatnonzero(np.isin(tokens, prompter.placeholder_ids))
        if self._shown and not len(placeholders):
            raise RowError("the model's chat template left the clip out of the prompt")
        if len(self._parts) > 1 and not {"pixel_values", "pixel_values_videos"} <= media.keys():
            name = prompter.spec.weights.model_name
            raise RowError(f"the row has an image and a video, and {name} can give this model only one of the kinds")
        self.media = media
        shown = (str(getattr(self._processor, f"{kind}_token", f"<{kind}>")) for kind in _kinds(self._shown))
        media_end = int(placeholders[-1]) + 1 if self._shown else 0
        thinks = opens_thought(text)
        request = prompter.request(row, tokens, media_end, (), opens_thought=thinks, **token_inputs)
        return Prompt(replace(request, positions=positions), row.messages(*shown), thinks)

    def _require_as_written(self, turns: list[Turn], text: str) -> None:
        """If another order of the parts, or one medium fewer, gives the same text, the template doesn't keep them."""
        media_first = [
            Turn(role, tuple(sorted(parts, key=lambda part: isinstance(part, str)))) for role, parts in turns
        ]
        if media_first != turns and text == self._render(media_first):
            kind = self._shown[-1].kind
            raise RowError(f"`content` has text before the {kind} part, and the model's chat template would reorder it")
        if len(self._shown) < 2:
            return

        def is_same_with(number: int, *parts: str | MediaRef) -> bool:
            return text == self._render([*turns[:number], Turn(turns[number].role, parts), *turns[number + 1 :]])

        for number, (_, parts) in enumerate(turns):
            for at, (part, following) in enumerate(pairwise([*parts, ""])):
                if isinstance(part, str):
                    continue
                if is_same_with(number, *parts[:at], *parts[at + 1 :]):
                    raise RowError(f"the model's chat template would leave out one of the row's {part.kind} parts")
                is_mixed = isinstance(following, MediaRef) and following.kind != part.kind
                if is_mixed and is_same_with(number, *parts[:at], following, part, *parts[at + 2 :]):
                    raise RowError("the model's chat template doesn't keep the order of the row's images and videos")

    def _render(self, turns: list[Turn]) -> str:
        chat = []
        for role, parts in turns:
            content = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
                for part in parts or [""]
            ]
            chat.append({"role": role, "content": content})
        return self._processor.apply_chat_template(chat, add_generation_prompt=True, **self._prompter.template_options)

    def encode(self, text: str, has_control_tokens: bool) -> Encoded:
        """What `apply_chat_template(tokenize=True)` does. That would expand a `<video>` in the question, too."""
        prompter = self._prompter
        for part in self._parts.values():
            part.calls = 0
        options = media_arguments(self._shown, prompter.video_metadata) | (prompter.spec.view.processor_kwargs or {})
        if prompter.tokenizer.bos_token and text.startswith(prompter.tokenizer.bos_token):
            options["add_special_tokens"] = False
        if has_control_tokens:  # not every tokenizer can do this
            options["sanitize_control_tokens"] = True
        inputs = dict(self._processor(text=[text], return_tensors="pt", **options))
        tokens = inputs.pop("input_ids")[0].numpy()
        inputs.pop("attention_mask", None)
        if _SECONDS in inputs:  # as a tensor it would get the model's dtype, and bf16 would move the frames' times
            inputs[_SECONDS] = np.asarray(inputs[_SECONDS])
        token_inputs = {name: inputs.pop(name) for name in _TOKEN_INPUTS if name in inputs}
        return Encoded(tokens, token_inputs, inputs)
