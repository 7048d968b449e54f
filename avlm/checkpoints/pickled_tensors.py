"""The tensors of a file of `torch.save`, by name."""

from pathlib import Path

import torch

from avlm.checkpoints.stored import StoredTensor, in_memory
from avlm.errors import RefusedError


def open_pickled_tensors(path: Path) -> dict[str, StoredTensor]:
    """Reads the whole file, so it is for adapters. `weights_only` builds nothing but tensors and plain data."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise RefusedError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}); save its tensors as safetensors"
        ) from None
    if not isinstance(content, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in content.values()):
        raise RefusedError(f"{path} should hold tensors by name, as a state dict does")
    return {str(name): in_memory(str(name), tensor.detach()) for name, tensor in content.items()}
