"""Bridge's Omni model in three steps. Its own forward pass would run the encoders again for every row."""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.inference.utils import InferenceMode

from avlm.families.omni.media_tensors import Tensors, apart, sound_tokens


class OmniRunner:
    """The three calls that every rank of a replica makes."""

    def __init__(self, model: Any, config: Any, device: torch.device) -> None:
        """`config` is transformers'."""
        self._model, self._config, self._device = model, config, device
        self._media: dict[int, torch.Tensor] = {}  # by the placeholder token that they replace
        self._context: Any = None

    def encode(self, media: Mapping[str, torch.Tensor]) -> dict[int, int]:
        """Keeps the media's embeddings for the prompts that follow. Returns their number for each placeholder token."""
        self._media, self._context, each = {}, None, apart(media)
        if seen := [self._see(medium) for medium in each if medium.keys() & {"pixel_values", "pixel_values_videos"}]:
            self._media[self._model.image_token_index] = torch.cat(seen)
        if heard := [self._hear(medium) for medium in each if "input_features" in medium]:
            self._media[self._model.sound_token_index] = torch.cat(heard)
        return {placeholder: len(embeddings) for placeholder, embeddings in self._media.items()}

    def _see(self, medium: Tensors) -> torch.Tensor:
        if "pixel_values" in medium:  # Megatron takes a single frame for an image. A video's are padded to a tubelet
            pixels = medium["pixel_values"][None]
            sizes = (medium["image_grid_hw"] * self._config.vision_config.patch_size).tolist()
        else:
            size = medium["pixel_values_videos"].shape[-2:]
            pixels = medium["pixel_values_videos"].reshape(-1, 3, *size)  # Megatron forms its own tubelets
            sizes = [size] * len(pixels)
        each_size, count = (torch.tensor(values, device=self._device) for values in (sizes, [len(sizes)]))
        return self._model._encode_images(pixels.to(self._device), each_size, None, count)

    def _hear(self, medium: Tensors) -> torch.Tensor:
        mel, mask = medium["input_features"].to(self._device), medium["input_features_mask"].to(self._device)
        tokens = sound_tokens(mask, self._config.audio_config.subsampling_factor)
        return self._model._encode_sound(mel, mask.sum(-1))[:tokens]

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
        return logits[0, -1, : self._config.text_config.vocab_size]  # Megatron may pad the vocabulary
