"""The audio tower's convolution biases, which some checkpoints store though their config has none.

transformers 4 ignored `convolution_bias`: its Parakeet had these biases, added them and saved them. So whatever stored
them ran with them. Under transformers 5, which AutoModel and Megatron-Bridge need, the tower is built without.
"""

import re
from dataclasses import replace

from avlm.checkpoints import automodel
from avlm.checkpoints.hf_tensors import open_tensors
from avlm.checkpoints.megatron.chunks import open_chunks
from avlm.families.sources import ModelSources

CONV_BIASES = re.compile(r"\.layers\.\d+\.conv\.(pointwise_conv[12]|depthwise_conv)\.bias$")


def has_biases_in_effect(sources: ModelSources) -> bool:
    """Whether any is stored, is not zero, and was in the model that was trained last."""
    if sources.megatron_adapter or (sources.adapter and automodel.mark_on_adapter(sources.adapter)):
        return False
    checkpoint = sources.checkpoint
    if iteration := checkpoint.megatron or checkpoint.torch_save:
        entries = {key: entry for key, entry in iteration.weights.items() if CONV_BIASES.search(key)}
        biases = open_chunks(replace(iteration, weights=entries))
    else:
        biases = open_tensors(checkpoint.weight_files, only=CONV_BIASES)
    return any(bias.read().any() for bias in biases.values())
