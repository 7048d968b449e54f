"""Linear layers that take the same input, run as one product."""

from typing import Any

import torch
import torch.nn.functional as F


class JoinedLinear:
    """The layers' tensors become views of the joined ones, so that joining takes no memory."""

    def __init__(self, *layers: Any) -> None:
        self._layers = layers
        names = ("weight",) if layers[0].bias is None else ("weight", "bias")
        self._joined = {name: torch.cat([getattr(layer, name) for layer in layers]) for name in names}
        self.read_weights()

    def read_weights(self) -> None:
        """Takes the tensors back, if another wrapper has taken them since."""
        for name, joined in self._joined.items():
            views = joined.split([layer.out_features for layer in self._layers])
            for layer, view in zip(self._layers, views, strict=True):
                if not (tensor := getattr(layer, name)).is_meta and not tensor.is_set_to(view):
                    tensor.data = view.copy_(tensor.data)  # frees the separate copy

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self._joined["weight"], self._joined.get("bias"))
