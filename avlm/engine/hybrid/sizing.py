"""Divides the memory that the weights leave between activations, recurrent states and the KV pool."""

from avlm.engine.planner import Capacity
from avlm.errors import RefusedError

GIB = 1 << 30
PASS_TOKENS = 8192
ACTIVATION_BYTES = 4 * GIB  # a full pass, the encoders, and the frames and features of a long clip
KV_SHARE = 0.15  # of what is left; on an 80 GB card that is more than the model's whole context
MAX_KV_TOKENS = 1 << 20
MAX_ROWS = {"cuda": 256, "cpu": 32}


def choose_capacity(free: int, slot_bytes: int, token_bytes: int, device_type: str, batch_size: int | None) -> Capacity:
    spare = free - min(ACTIVATION_BYTES, free // 2)
    kv_tokens = min(MAX_KV_TOKENS, int(spare * KV_SHARE) // max(1, token_bytes))
    # Two slots hold no row: the prefix that waits to be forked, and the one that padding writes to.
    fitting = (spare - kv_tokens * token_bytes) // max(1, slot_bytes) - 2
    if fitting < 1:
        raise RefusedError(f"only {free / GIB:.1f} GiB of {device_type} memory is free beside the weights: no row fits")
    if batch_size and batch_size > fitting:
        raise RefusedError(
            f"batch_size {batch_size} doesn't fit in the {free / GIB:.1f} GiB that is free beside the weights; "
            f"use at most {fitting}, or leave it unset"
        )
    return Capacity(batch_size or min(fitting, MAX_ROWS[device_type]), kv_tokens, PASS_TOKENS)
