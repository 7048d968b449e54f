"""The plain engine for rows with several media.

transformers' forward pass takes neither videos of different sizes nor a video beside images. It does take their
embeddings, so each medium goes through the stock tower alone.
"""

from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.nemotron_h_omni.modeling_nemotron_h_omni import compute_retention_mask

from avlm.engine.jobs import ClipJob, Request
from avlm.engine.plain import PlainEngine
from avlm.families.omni.media_tensors import apart


class OmniPlainEngine(PlainEngine):
    """It leaves a row with one medium wholly to transformers."""

    def _inputs(self, request: Request, job: ClipJob) -> dict[str, Any]:
        inputs = super()._inputs(request, job)
        if len(apart(job.media)) < 2:
            return inputs
        media, tokens = apart({name: inputs.pop(name) for name in job.media}), inputs["input_ids"]
        if sounds := [medium for medium in media if "input_features" in medium]:
            for name in ("input_features", "input_features_mask"):
                inputs[name] = torch.cat([sound[name] for sound in sounds])
        if seen := [self._see(medium) for medium in media if medium.keys() & {"pixel_values", "pixel_values_videos"}]:
            embeddings, is_kept = (torch.cat(parts) for parts in zip(*seen, strict=True))
            stays = torch.ones_like(tokens, dtype=torch.bool)
            stays[tokens == self._model.image_token_id] = is_kept
            inputs |= {name: inputs[name][stays][None] for name in ("input_ids", "attention_mask")}
            pooled: Any = (embeddings[is_kept],)
            inputs["mm_encoder_outputs"] = {"image": BaseModelOutputWithPooling(pooler_output=pooled)}
        return inputs

    def _see(self, medium: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The embeddings of its pictures, and which of them pruning keeps."""
        model = self._model
        if "pixel_values" in medium:
            (image,) = model.get_image_features(medium["pixel_values"], medium["image_grid_hw"]).pooler_output
            return image, image.new_ones(len(image), dtype=torch.bool)
        tubelets = medium["pixel_values_videos"]
        (video,) = model.get_video_features(tubelets).pooler_output
        return video, compute_retention_mask(video, tubelets.shape[1], model.video_pruning_rate)
