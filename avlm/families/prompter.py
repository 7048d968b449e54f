"""Between rows and tokens: what every model family's prompter has in common."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from transformers.utils.chat_template_utils import mark_control_tokens

from avlm.checkpoints.vocabulary import as_token_ids
from avlm.config.parts import SamplingSpec
from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.data.rows import Row
from avlm.data.turns import Turn
from avlm.engine.jobs import Request, Sampling, Tokens
from avlm.errors import RefusedError, RowError
from avlm.families.letters import letters_of
from avlm.families.thinking import Thinking
from avlm.media.clip import Clip, MediaOptions
from avlm.media.paths import MediaRef
from avlm.runs.records import is_multiple_choice

_FEWER_PICTURES = {"video": ("frames", "lower max_video_frames"), "image": ("images", "show fewer or smaller images")}


class Prompt(NamedTuple):
    """A row as the engine gets it, and as its record shows it."""

    request: Request
    messages: list[dict[str, str]]  # as the record's `conversations` shows them
    opens_thought: bool = False


def is_shown(clip: Clip) -> bool:
    """`include_video` and `include_audio` may leave nothing of a medium."""
    return len(clip.frames) > 0 or clip.sound is not None


def as_shown(row: Row, clips: Sequence[Clip]) -> Row:
    """The row as if it had never named the media of which nothing is shown."""
    if all(map(is_shown, clips)):
        return row
    left, turns = iter(clips), []
    for role, parts in row.turns:
        kept: list[str | MediaRef] = []
        for part in parts:
            if isinstance(part, str) and kept and isinstance(last := kept[-1], str):
                kept[-1] = last + part
            elif isinstance(part, str) or is_shown(next(left)):
                kept.append(part)
        turns.append(Turn(role, tuple(kept)))
    return replace(row, turns=tuple(turns))


class ClipPrompts(Protocol):
    """The prompts of rows that show the same media, for which the media's share of the work is done once."""

    @property
    def media(self) -> dict[str, torch.Tensor]:
        """Complete once a prompt has been built. It may be computed only when it is asked for."""

    def prompt(self, row: Row) -> Prompt: ...


class Prompter(ABC):
    """A model's way from rows to requests, and from tokens back to text."""

    sampling_rate: int | None = None  # None if the model is given no sound
    why_deaf = "this model has no audio tower"
    lock = threading.Lock()  # a tokenizer may not be used by two threads at once, and a model's variants share theirs

    def __init__(self, spec: ModelSpec, model: Any, processor: Any) -> None:
        self.spec = spec
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.sampling = _sampling(spec.sampling, model.generation_config)
        if not processor.chat_template:
            raise RefusedError(f"{spec.cite('model_path')} has no chat template, so no prompt can be built")
        self.thinking = Thinking(spec, processor)
        self.template_options = dict(self.thinking.template_options)
        self._vocabulary = model.config.get_text_config().vocab_size
        # In a row's text these must stay text. Longest first, so that none hides inside another.
        control = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        control |= {str(getattr(processor, f"{kind}_token", None) or "") for kind in ("image", "video", "audio")}
        self.control_tokens = sorted(control - {""}, key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, self.control_tokens)) or "(?!)")
        self.stop_ids = frozenset(as_token_ids(model.generation_config.eos_token_id) or [self.tokenizer.eos_token_id])
        stop_strings = getattr(model.generation_config, "stop_strings", None) or []
        if stop_strings and spec.continues_format_1 and spec.execution.engine != "plain":
            warn("this run goes on as it began, without the generation config's stop_strings", affects_scores=True)
            stop_strings = []
        self._stop_strings = [stop_strings] if isinstance(stop_strings, str) else list(stop_strings)
        # A token holds a byte or more, and decoding may drop the first token's leading space.
        self._stop_window = 1 + max((len(text.encode()) for text in self._stop_strings), default=0)
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        owners = (model.config, processor)
        ids = (getattr(owner, f"{kind}_token_id", None) for owner in owners for kind in ("image", "video"))
        self.placeholder_ids = [token for token in ids if isinstance(token, int)]

    @abstractmethod
    def for_clips(self, *clips: Clip) -> ClipPrompts:
        """One clip for each of the rows' media, in their order."""

    def shown(self, clips: Sequence[Clip]) -> list[Clip]:
        """Those that go into the prompt. A video does without its sound, but sound alone would be lost."""
        if self.spec.view.include_audio and not self.sampling_rate and any(clip.kind == "sound" for clip in clips):
            raise RowError(f"the row has sound alone, and {self.why_deaf}; include_audio: false asks it without")
        return list(filter(is_shown, clips))

    def request(
        self,
        row: Row,
        tokens: Tokens,
        media_end: int,
        pictures: Sequence[slice] = (),
        *,
        opens_thought: bool,
        **token_inputs: torch.Tensor,
    ) -> Request:
        """That of the row's first sample."""
        self._require_within_context(row, tokens, pictures)
        request = Request(row.index, tokens, media_end, self.sampling, self.is_complete, token_inputs, row=row.index)
        has_choices = self.spec.sampling.choice_probs and is_multiple_choice(row)
        choices = letters_of(self.tokenizer, self._vocabulary).choices(row) if has_choices else None
        return replace(request, pictures=pictures, thought=self.thinking.thought(opens_thought), choices=choices)

    def as_asked(self, row: Row) -> Row:
        """With what the settings add to its question. Its record shows it without."""
        return self.thinking.told(row)

    def as_text(self, text: str) -> str:
        """Marks what looks like a control token, so that a tokenizer with `sanitize_control_tokens` spells it out."""
        return mark_control_tokens(text, self._control_pattern)

    def as_text_turn(self, turn: Turn) -> Turn:
        return Turn(turn.role, tuple(self.as_text(part) if isinstance(part, str) else part for part in turn.parts))

    def is_complete(self, generated: Sequence[int]) -> bool:
        """Every engine asks this after each token."""
        if generated[-1] in self.stop_ids:
            return True
        if not self._stop_strings:
            return False
        tail = self.tokenizer.decode(generated[-self._stop_window :], clean_up_tokenization_spaces=False)
        return any(text in tail for text in self._stop_strings)

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()

    @property
    def media_options(self) -> MediaOptions:
        return MediaOptions.of(self.spec.view, self.sampling_rate, self._seconds_in_context())

    def _seconds_in_context(self) -> float | None:
        """How much sound would fill the context alone. Remote code that doesn't tell is taken for Omni's."""
        if not self._context or not self.sampling_rate:
            return None
        hop = getattr(self.processor, "audio_hop_length", 160)
        return self._context * hop * getattr(self.processor, "audio_subsampling_factor", 8) / self.sampling_rate

    def _require_within_context(self, row: Row, tokens: Tokens, pictures: Sequence[slice]) -> None:
        """The advice is to shrink the largest part, and the next too if the prompt wouldn't fit even without it."""
        if not self._context or len(tokens) < self._context:
            return
        if not pictures and len(places := np.flatnonzero(np.isin(tokens, self.placeholder_ids))):
            pictures = [slice(places[0], places[-1] + 1)]
        frames = sum(len(tokens[span]) for span in pictures)  # with the labels between them
        sound = int((tokens == getattr(self.processor, "audio_token_id", -1)).sum())
        kinds = {medium.kind for medium in row.media}
        seen = [_FEWER_PICTURES[kind] for kind in _FEWER_PICTURES if kind in kinds]
        parts = [
            (frames, " and ".join(name for name, _ in seen), " or ".join(mend for _, mend in seen)),
            (sound, "sound", "shorten the sound" if "sound" in kinds else "set include_audio: false"),
            (len(tokens) - frames - sound, "text", "shorten the row's text"),
        ]
        left, blamed, mends = len(tokens), [], []
        for size, name, mend in sorted(parts, reverse=True):
            if left >= self._context:
                left -= size
                blamed.append(f"{size:,} for its {name}")
                mends.append(mend)
        found = f"the prompt has {len(tokens):,} tokens ({' and '.join(blamed)})"
        raise RowError(f"{found} and the model's context is {self._context:,}; {' and '.join(mends)}")

    def video_metadata(self, clip: Clip) -> dict[str, Any]:
        metadata: dict[str, Any] = {"total_num_frames": len(clip.frames)}
        if self.spec.view.include_video_metadata:
            return metadata | {"fps": clip.fps, "frames_indices": clip.steady_indices}
        return metadata | {"frames_indices": list(range(len(clip.frames)))}


def _sampling(asked: SamplingSpec, generation_config: Any) -> Sampling:
    """A penalty that the settings leave open comes from the checkpoint."""
    penalty, ngram_size = asked.repetition_penalty, asked.no_repeat_ngram_size
    return Sampling(
        asked.max_new_tokens,
        float(penalty or generation_config.repetition_penalty or 1),
        (generation_config.no_repeat_ngram_size or 0) if ngram_size is None else ngram_size,
        asked.temperature or 0.0,
        asked.top_k or 0,
        asked.top_p or 1.0,
        asked.seed,
    )
