"""The language model's layers as one function from embeddings to final hidden states."""

from typing import Any

import numpy as np
import torch

from avlm.engine.devices import free_bytes, inference, upload, upload_integers
from avlm.engine.kernels import kernels_for
from avlm.engine.packed.batch import Batch, Layout
from avlm.engine.packed.layers import LAYER_KINDS, Layer
from avlm.engine.packed.passes import Copies
from avlm.engine.packed.sizing import Sizing
from avlm.engine.replica import Replica

SLOTS_A_COPY = 64  # a layer's share of them passes through a temporary tensor


def why_unsupported(config: Any) -> str | None:
    """What of a NemotronH config the kernels don't compute."""
    if (config.mlp_hidden_act, config.mamba_hidden_act) != ("relu2", "silu"):
        return "its activations are not squared ReLU and SiLU"
    if config.n_group != 1:
        return "its router chooses experts by group"
    return None


def wrap_layers(backbone: Any, replica: Replica) -> list[Layer]:
    kernels, dtype = kernels_for(backbone.norm_f.weight.device), backbone.norm_f.weight.dtype
    return [LAYER_KINDS[block.block_type](block.mixer, kernels, replica, dtype) for block in backbone.layers]


def state_bytes(layers: list[Layer]) -> tuple[int, int]:
    """For each sequence, and for each token."""
    return sum(layer.slot_bytes for layer in layers), sum(layer.token_bytes for layer in layers)


class LayerStack:
    """All ranks of a replica build theirs at the same time, and agree on one capacity."""

    @inference()
    def __init__(self, backbone: Any, replica: Replica, sizing: Sizing) -> None:
        self._replica = replica
        self.is_whole = replica.size == 1
        self._norms = [block.norm for block in backbone.layers] + [backbone.norm_f]
        self.device = backbone.norm_f.weight.device
        self._kernels = kernels_for(self.device)
        self._layers = wrap_layers(backbone, replica)
        with_state = [depth for depth, layer in enumerate(self._layers, 1) if layer.slot_bytes or layer.token_bytes]
        self._depth_with_state = max(with_state, default=0)
        # A full pass in float32 outgrows its memory. A split replica shares that with NCCL, and can't try again.
        if backbone.norm_f.weight.dtype == torch.float32 or not self.is_whole:
            sizing = sizing.with_short_passes()
        free = replica.least(free_bytes(self.device))
        self.capacity = sizing.choose(free, *state_bytes(self._layers), self.device.type)
        for layer in self._layers:  # one more slot and one more key than the planner knows of, for padding to write to
            layer.allocate(self.capacity.slots + 1, self.capacity.kv_tokens + 1)

    def read_weights(self) -> None:
        for layer in self._layers:
            layer.read_weights()

    def lead(self, embeddings: torch.Tensor, layout: Layout, batch: Batch) -> torch.Tensor:
        with self._replica.leading(layout, embeddings):
            return self(embeddings, batch)

    def copy(self, copies: Copies) -> None:
        if copies.keys:  # a slot's state never goes without its keys
            with self._replica.telling(copies):
                self._copy(copies)

    def _copy(self, copies: Copies) -> None:
        keys = [np.arange(length)[:, None] + [source, target] for source, target, length in copies.keys]
        self._copy_rows(np.concatenate(keys), [part for layer in self._layers for part in layer.by_key()])
        states = [part for layer in self._layers for part in layer.by_slot()]
        for first in range(0, len(copies.slots), SLOTS_A_COPY):
            self._copy_rows(np.array(copies.slots[first : first + SLOTS_A_COPY]), states)

    def _copy_rows(self, pairs: np.ndarray, tensors: list[torch.Tensor]) -> None:
        sources, targets = upload_integers(pairs.T.copy(), self.device)
        for tensor in tensors:
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    @inference()
    def follow(self) -> None:
        """Takes part in the passes of the replica's first rank, for one turn."""
        with self._replica.in_pass():
            self.read_weights()
            for message in self._replica.messages():
                if isinstance(message, Copies):
                    self._copy(message)
                else:
                    layout, embeddings = self._replica.led(message, like=self._norms[0].weight)
                    self(embeddings, layout.view(upload(layout.packed(), self.device)))

    def __call__(self, embeddings: torch.Tensor, batch: Batch) -> torch.Tensor:
        """The hidden state of each segment's last token, padded."""
        update, residual = embeddings, torch.zeros_like(embeddings)
        for depth, norm in enumerate(self._norms):
            if depth == self._depth_with_state:  # the other tokens have left all that they will
                update, residual = update[batch.last_tokens], residual[batch.last_tokens]
            update = self._kernels.add_norm(update, residual, norm.weight, norm.variance_epsilon)
            if depth < len(self._layers):
                update = self._layers[depth](update, batch)
        return update
