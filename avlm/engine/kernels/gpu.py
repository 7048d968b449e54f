"""The Triton kernels, under the same names as their twins.

Launch shapes are fixed, because autotuning from a cold cache takes minutes. They were chosen on an H100 and an H200.
"""

from avlm.engine.kernels.attention import attend
from avlm.engine.kernels.convolution import convolve
from avlm.engine.kernels.dense import fp8_linear, gelu_linear
from avlm.engine.kernels.drawing import draw
from avlm.engine.kernels.experts import mix_experts
from avlm.engine.kernels.pointwise import add_layer_norm, add_norm, gated_norm, squared_relu
from avlm.engine.kernels.recurrence import scan
from avlm.engine.kernels.resampling import resize

__all__ = [
    "add_layer_norm", "add_norm", "attend", "convolve", "draw", "fp8_linear", "gated_norm", "gelu_linear",
    "mix_experts", "resize", "scan", "squared_relu",
]  # fmt: skip
