"""The language model's layers as one function from embeddings to final hidden states."""

from typing import Any

import torch

from avlm.engine.hybrid.batch import Batch
from avlm.engine.hybrid.layers import LAYER_KINDS
from avlm.engine.kernels import kernels_for


def why_unsupported(config: Any) -> str | None:
    """What of a NemotronH config the kernels don't compute."""
    if (config.mlp_hidden_act, config.mamba_hidden_act) != ("relu2", "silu"):
        return "its activations are not squared ReLU and SiLU"
    if config.n_group != 1:
        return "its router chooses experts by group"
    return None


class LayerStack:
    def __init__(self, backbone: Any) -> None:
        self._kernels = kernels_for(backbone.device)
        self._norms = [block.norm for block in backbone.layers] + [backbone.norm_f]
        self._layers = [LAYER_KINDS[block.block_type](block.mixer, self._kernels) for block in backbone.layers]
        self.slot_bytes = sum(layer.slot_bytes for layer in self._layers)
        self.token_bytes = sum(layer.token_bytes for layer in self._layers)

    def allocate(self, slots: int, kv_tokens: int) -> None:
        for layer in self._layers:
            layer.allocate(slots, kv_tokens)

    def __call__(self, embeddings: torch.Tensor, batch: Batch) -> torch.Tensor:
        residual = torch.zeros_like(embeddings)
        update = embeddings
        for layer, norm in zip(self._layers, self._norms, strict=False):
            update = layer(self._kernels.add_norm(update, residual, norm.weight, norm.variance_epsilon), batch)
        return self._kernels.add_norm(update, residual, self._norms[-1].weight, self._norms[-1].variance_epsilon)
