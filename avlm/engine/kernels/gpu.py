"""The Triton kernels, under the same names as their twins.

Launch shapes are fixed, because autotuning from a cold cache takes minutes. They were chosen on an H100.
"""

from avlm.engine.kernels.attention import attend
from avlm.engine.kernels.convolution import convolve
from avlm.engine.kernels.experts import mix_experts
from avlm.engine.kernels.pointwise import add_norm, gated_norm, squared_relu
from avlm.engine.kernels.recurrence import scan

__all__ = ["add_norm", "attend", "convolve", "gated_norm", "mix_experts", "scan", "squared_relu"]
