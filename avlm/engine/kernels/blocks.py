"""Block sizes that suit the tensor cores and the card."""

from functools import cache

import torch


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def dot_block(size: int, limit: int = 1 << 30) -> int:
    """A block that covers `size`, up to `limit`. Triton's matrix products need at least 16."""
    return max(16, min(limit, power_of_two(size)))


def blocks_of(size: int, block: int) -> int:
    return -(-size // block)


def pipeline_stages(wanted: int, stage_bytes: int, device: torch.device, other_bytes: int = 0) -> int:
    """As many of the wanted stages as fit in the card's shared memory."""
    return max(1, min(wanted, (_shared_bytes(device) - other_bytes) // stage_bytes))


@cache
def _shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return 1 << 30
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]
