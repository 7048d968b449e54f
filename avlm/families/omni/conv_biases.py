"""The audio tower's convolution biases, which some checkpoints store though their config has none.

transformers 4 ignored `convolution_bias`: its Parakeet had these biases, added them and saved them. So whatever stored
them ran with them. Under transformers 5, which AutoModel and Megatron-Bridge need, the tower is built without.
"""

import re
from dataclasses import replace

import torch

from avlm.checkpoints import automodel
from avlm.checkpoints.hf_tensors import open_tensors
from avlm.checkpoints.locate import Checkpoint
from avlm.checkpoints.megatron.chunks import open_chunks
from avlm.families.sources import ModelSources
from avlm.families.switch import WeightSwitch

CONV_BIASES = re.compile(r"\.layers\.\d+\.conv\.(pointwise_conv[12]|depthwise_conv)\.bias$")


def may_have_biases(sources: ModelSources) -> bool:
    """Whether the model that was trained last had those that its base stores."""
    return not (sources.megatron_adapter or (sources.adapter and automodel.mark_on_adapter(sources.adapter)))


def stores_biases(checkpoint: Checkpoint) -> bool:
    """Whether any is stored that is not zero."""
    if iteration := checkpoint.megatron or checkpoint.torch_save:
        entries = {key: entry for key, entry in iteration.weights.items() if CONV_BIASES.search(key)}
        biases = open_chunks(replace(iteration, weights=entries))
    else:
        biases = open_tensors(checkpoint.weight_files, only=CONV_BIASES)
    return any(bias.read().any() for bias in biases.values())


def fit_conv_biases(model: torch.nn.Module, are_wanted: bool, switch: WeightSwitch) -> None:
    """Adds or removes them. New ones get their values at the switch's next `apply`."""
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Conv1d) or not CONV_BIASES.search(f"{name}.bias"):
            continue
        if not are_wanted:
            module.bias = None
        elif module.bias is None:
            switch.renew_next([f"{name}.bias"])
            module.bias = torch.nn.Parameter(module.weight.new_empty(module.out_channels), requires_grad=False)
