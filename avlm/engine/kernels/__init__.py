"""The hybrid runner's operations: Triton kernels for a GPU, and plain torch twins that define what they compute."""

from types import ModuleType

import torch


def kernels_for(device: torch.device) -> ModuleType:
    if device.type == "cuda":
        from avlm.engine.kernels import gpu

        return gpu
    from avlm.engine.kernels import twins

    return twins
