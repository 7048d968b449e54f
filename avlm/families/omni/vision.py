"""The vision tower's forward pass on the stock modules' weights, with its adds, norms and activations fused."""

from types import ModuleType
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# cuDNN takes a third less time than the others, but plans anew for each shape. Videos have few, and images have many.
_FOR_VIDEO = [SDPBackend.CUDNN_ATTENTION, *_ATTENTION]


def patch_features(tower: Any, kernels: ModuleType, pixels: torch.Tensor, is_image: bool = False) -> torch.Tensor:
    """Of (tubelets or images, patches, width)."""
    embedded = tower.embeddings.embed_image(pixels) if is_image else tower.embeddings.embed_video(pixels)
    layers, residual = tower.encoder.layer, embedded.flatten(0, 1)
    is_gelu = tower.config.hidden_act == "gelu" and not tower.config.use_swiglu_ffn

    def add_and_norm(update: torch.Tensor, scale: Any, norm: Any) -> torch.Tensor:
        return kernels.add_layer_norm(update, scale.lambda1, residual, norm.weight, norm.bias, norm.eps)

    normed = layers[0].norm1(residual)
    with sdpa_kernel(_ATTENTION if is_image else _FOR_VIDEO, set_priority=True):
        for layer, following in zip(layers, [*layers[1:], None], strict=True):
            attended = layer.attention(normed.view(embedded.shape))[0].flatten(0, 1)
            normed, mlp = add_and_norm(attended, layer.layer_scale1, layer.norm2), layer.mlp
            update = mlp.fc2(kernels.gelu_linear(normed, mlp.fc1.weight, mlp.fc1.bias)) if is_gelu else mlp(normed)
            if following is not None:
                normed = add_and_norm(update, layer.layer_scale2, following.norm1)
    residual.addcmul_(update, layers[-1].layer_scale2.lambda1)
    return residual.view(embedded.shape)[:, tower.config.num_summary_tokens :]
