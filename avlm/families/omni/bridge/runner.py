"""Bridge's Omni model in three steps. Its own forward pass would run the encoders again for every row."""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.inference.utils import InferenceMode


class OmniRunner:
    """The three calls that every rank of a replica makes."""

    def __init__(self, model: Any, vocabulary: int, device: torch.device) -> None:
        self._model, self._vocabulary, self._device = model, vocabulary, device
        self._media: dict[int, torch.Tensor] = {}  # by the placeholder token that they replace
        self._context: Any = None

    def encode(self, media: Mapping[str, torch.Tensor]) -> dict[int, int]:
        """Keeps a clip's embeddings for the prompts that follow. Returns their number for each placeholder token."""
        model, device = self._model, self._device
        self._media, self._context = {}, None
        if "pixel_values_videos" in media:
            size = media["pixel_values_videos"].shape[-2:]
            frames = media["pixel_values_videos"].reshape(-1, 3, *size).to(device)  # Megatron forms its own tubelets
            sizes, count = (torch.tensor(values, device=device) for values in ([size] * len(frames), [len(frames)]))
            self._media[model.image_token_index] = model._encode_images(frames, sizes, None, count)
        if "input_features" in media:
            mel, mask = media["input_features"].to(device), media["input_features_mask"].to(device)
            self._media[model.sound_token_index] = model._encode_sound(mel, mask.sum(-1))
        return {placeholder: len(embeddings) for placeholder, embeddings in self._media.items()}

    def prefill(self, prompt: torch.Tensor, max_new_tokens: int) -> torch.Tensor:
        tokens = prompt.to(self._device)[None]
        embeddings = self._embed(tokens)
        for placeholder, media in self._media.items():
            embeddings = self._model._merge_projected_media(embeddings, tokens, media, placeholder, None)
        self._context = StaticInferenceContext(1, len(prompt) + max_new_tokens)
        return self._forward(embeddings)

    def step(self, token: int) -> torch.Tensor:
        self._context.enable_decode_mode()
        return self._forward(self._embed(torch.tensor([[token]], device=self._device)))

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._model.language_model.embedding(input_ids=tokens, position_ids=None)

    def _forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        with InferenceMode.active():  # without it, the Mamba layers pass over the context
            logits = self._model.language_model(
                input_ids=None,
                position_ids=None,
                attention_mask=None,
                decoder_input=embeddings,
                inference_context=self._context,
                runtime_gather_output=True,
            )
        self._context.sequence_len_offset += len(embeddings)
        return logits[0, -1, : self._vocabulary]  # Megatron may pad the vocabulary
