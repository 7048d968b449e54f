"""Prompts for any transformers video model, built by its own processor and chat template."""

import copy
from typing import Any

import numpy as np
import torch

from avlm.checkpoints.chat_templates import Template
from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.data.rows import Row
from avlm.data.turns import Turn
from avlm.errors import RefusedError, RowError
from avlm.families.prompter import Prompt, Prompter, opens_thought
from avlm.media.clip import Clip

_TOKEN_INPUTS = ("token_type_ids", "mm_token_type_ids")


class VlmPrompter(Prompter):
    """The prompter for any of transformers' video processors."""

    def __init__(self, spec: ModelSpec, model: Any, processor: Any, trained_template: Template | None = None) -> None:
        if getattr(processor, "video_processor", None) is None:
            raise RefusedError(f"{spec.cite('model_path')} has no video processor, so it can't be shown a clip")
        if not spec.view.include_video_metadata:
            raise RefusedError(f"{spec.cite('include_video_metadata')}, but this processor would invent times")
        super().__init__(spec, model, processor)
        if trained_template:  # SmolVLM's processor takes a built-in one for a video, unless it is handed another
            self.template_options["chat_template"] = trained_template.text
        for key in ("include_audio", "audio_sampling_rate", "single_line"):
            if spec.is_set(key) and spec.value(key):
                problem = f"{spec.cite(key)} has no effect: {spec.weights.model_name} gives a model no sound"
                warn(problem, affects_scores=True)

    def for_clips(self, *clips: Clip) -> "_VlmClip":
        return _VlmClip(self, clips[0] if clips else None)


class _OncePerClip:
    """A video processor that works on its first call and repeats the result, for the clip's other questions."""

    def __init__(self, video_processor: Any) -> None:
        self._video_processor = video_processor
        self._result: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._video_processor, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._result is None:
            self._result = self._video_processor(*args, **kwargs)
        return self._result.copy()


class _VlmClip:
    def __init__(self, prompter: VlmPrompter, clip: Clip | None) -> None:
        self._prompter = prompter
        self._clip = clip
        self._processor = copy.copy(prompter.processor)
        self._processor.video_processor = _OncePerClip(prompter.processor.video_processor)
        self.media: dict[str, torch.Tensor] = {}

    def prompt(self, row: Row) -> Prompt:
        prompter, clip = self._prompter, self._clip
        turns = [prompter.as_text_turn(turn) for turn in row.turns]
        text = self._render(turns)
        clip_first = [Turn(role, tuple(sorted(parts, key=lambda part: isinstance(part, str)))) for role, parts in turns]
        if clip_first != turns and text == self._render(clip_first):
            raise RowError("`content` has text before the video part, and the model's chat template would reorder it")
        inputs = self._process(text, has_control_tokens=turns != list(row.turns))
        tokens = inputs.pop("input_ids")[0].numpy()
        inputs.pop("attention_mask", None)
        token_inputs = {name: inputs.pop(name) for name in _TOKEN_INPUTS if name in inputs}
        placeholders = np.flatnonzero(np.isin(tokens, prompter.placeholder_ids))
        if clip and not len(placeholders):
            raise RowError("the model's chat template left the clip out of the prompt")
        self.media = inputs
        messages = row.messages(getattr(self._processor, "video_token", "<video>"))
        media_end = int(placeholders[-1]) + 1 if clip else 0
        request = prompter.request(row, tokens, media_end, **token_inputs)
        return Prompt(request, messages, opens_thought(text))

    def _render(self, turns: list[Turn]) -> str:
        chat = []
        for role, parts in turns:
            content = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
                for part in parts or [""]
            ]
            chat.append({"role": role, "content": content})
        return self._processor.apply_chat_template(chat, add_generation_prompt=True, **self._prompter.template_options)

    def _process(self, text: str, has_control_tokens: bool) -> dict[str, Any]:
        """What `apply_chat_template(tokenize=True)` does. That would expand a `<video>` in the question, too."""
        prompter, clip = self._prompter, self._clip
        options: dict[str, Any] = {}
        if clip:
            metadata = [prompter.video_metadata(clip)]
            options |= {"videos": [[clip.frames]], "video_metadata": metadata, "do_sample_frames": False}
        if prompter.tokenizer.bos_token and text.startswith(prompter.tokenizer.bos_token):
            options["add_special_tokens"] = False
        if has_control_tokens:  # not every tokenizer can do this
            options["sanitize_control_tokens"] = True
        return dict(self._processor(text=[text], return_tensors="pt", **options))
