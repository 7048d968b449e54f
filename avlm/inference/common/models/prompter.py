"""Between rows and tokens: what every model family's prompter has in common."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from transformers.utils.chat_template_utils import mark_control_tokens

from avlm.config.settings import Settings
from avlm.console import warn
from avlm.data.rows import Row
from avlm.engine.jobs import Request
from avlm.errors import RefusedError, RowError
from avlm.media.clip import Clip


class Prompt(NamedTuple):
    request: Request
    messages: list[dict[str, str]]  # as the record's `conversations` shows them


class ClipPrompts(Protocol):
    """Builds the prompts of one clip, doing the clip's share of the work once."""

    media: dict[str, torch.Tensor]  # complete once a prompt has been built

    def prompt(self, row: Row) -> Prompt: ...


class Prompter(ABC):
    sampling_rate: int | None = None  # None if the model is given no sound

    def __init__(self, settings: Settings, model: Any, processor: Any) -> None:
        self.settings = settings
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.lock = threading.Lock()  # a tokenizer may not be used by two threads at once
        if not processor.chat_template:
            raise RefusedError(f"{settings.cite('model_path')} has no chat template, so no prompt can be built")
        self.template_options = {}
        if "enable_thinking" in str(processor.chat_template):
            self.template_options["enable_thinking"] = settings.reasoning
        elif settings.reasoning:
            warn(f"{settings.cite('reasoning')} has no effect: this model's chat template has no thinking switch")
        self.thinks = self.template_options.get("enable_thinking", False)
        # In a row's text these must stay text. Longest first, so that none hides inside another.
        control = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        control |= {str(getattr(processor, f"{kind}_token", None) or "") for kind in ("image", "video", "audio")}
        self.control_tokens = sorted(control - {""}, key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, self.control_tokens)) or "(?!)")
        stop_ids = model.generation_config.eos_token_id
        stop_ids = self.tokenizer.eos_token_id if stop_ids is None else stop_ids
        self.stop_ids = frozenset(stop_ids if isinstance(stop_ids, list | tuple) else [stop_ids])
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None)

    @abstractmethod
    def for_clip(self, clip: Clip | None) -> ClipPrompts: ...

    def as_text(self, text: str) -> str:
        """Marks what looks like a control token, so that a tokenizer with `sanitize_control_tokens` spells it out."""
        return mark_control_tokens(text, self._control_pattern)

    def is_complete(self, generated: Sequence[int]) -> bool:
        return generated[-1] in self.stop_ids

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()

    def require_within_context(self, length: int) -> None:
        if self._context and length >= self._context:
            raise RowError(
                f"the prompt has {length:,} tokens and the model's context is {self._context:,}; lower max_video_frames"
            )

    def video_metadata(self, clip: Clip) -> dict[str, Any]:
        metadata: dict[str, Any] = {"total_num_frames": len(clip.frames)}
        if self.settings.include_video_metadata:
            return metadata | {"fps": clip.fps, "frames_indices": clip.steady_indices}
        return metadata | {"frames_indices": list(range(len(clip.frames)))}
