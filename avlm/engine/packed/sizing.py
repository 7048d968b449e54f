"""Divides the memory that the weights leave between activations, recurrent states and the KV pool."""

import math
from dataclasses import dataclass, replace

from avlm.engine.packed.planner import Capacity
from avlm.errors import RefusedError

GIB = 1 << 30
PASS_TOKENS = 16384
ACTIVATION_BYTES = 4 * GIB  # a short pass, the encoders, the frames and features of a long clip, and NVDEC
FULL_PASS_BYTES = 2 * GIB  # more, which is better spent on rows while those are few
KV_SHARE = 0.15  # of what is left; on an 80 GB card that is more than the model's whole context
MAX_KV_TOKENS = 1 << 20
# Rows that may think need more keys, and their clips stay longer. At 800 tokens a row, keys and slots end together.
LONG_ANSWER, LONG_KV_SHARE, LONG_MAX_KV_TOKENS = 1024, 0.24, 1 << 22
MAX_ROWS = {"cuda": 1024, "cpu": 32}


@dataclass(frozen=True)
class Sizing:
    """The limits within which an engine's capacity is chosen."""

    batch_size: int | None = None
    ranks_on_device: int = 1
    pass_tokens: int = PASS_TOKENS
    max_kv_tokens: int = MAX_KV_TOKENS
    kv_share: float = KV_SHARE

    def for_answers_of(self, tokens: int) -> "Sizing":
        return replace(self, max_kv_tokens=LONG_MAX_KV_TOKENS, kv_share=LONG_KV_SHARE) if tokens > LONG_ANSWER else self

    def with_short_passes(self) -> "Sizing":
        return replace(self, pass_tokens=min(self.pass_tokens, PASS_TOKENS // 2))

    def least_free(self, slot_bytes: int, token_bytes: int, tokens: int) -> int:
        """With this much memory, `choose` makes room for the batch, or one row, and for that many tokens."""
        slots = (self.batch_size or 1) + 2
        for_keys, for_slots = (tokens + 1) * token_bytes / KV_SHARE, slots * slot_bytes / (1 - KV_SHARE)
        return ACTIVATION_BYTES + math.ceil(max(for_keys, for_slots))

    def choose(self, free: int, slot_bytes: int, token_bytes: int, device_type: str) -> Capacity:
        free //= self.ranks_on_device
        spare = free - min(ACTIVATION_BYTES, free // 2)

        def keys_in(share: float) -> int:
            return min(self.max_kv_tokens, int(spare * share) // max(1, token_bytes))

        def rows_beside(kv_tokens: int) -> int:
            # Two slots hold no row: the prefix that waits to be forked, and the one that padding writes to.
            return (spare - kv_tokens * token_bytes) // max(1, slot_bytes) - 2

        fitting = rows_beside(keys_in(KV_SHARE))
        room = f"the {free / GIB:.1f} GiB of {device_type} memory that is free beside the weights"
        if fitting < 1:
            raise RefusedError(f"no row fits in {room}")
        if self.batch_size and self.batch_size > fitting:
            raise RefusedError(f"batch_size {self.batch_size} doesn't fit in {room}; use at most {fitting} or unset it")
        rows = self.batch_size or min(max(1, rows_beside(keys_in(self.kv_share))), MAX_ROWS[device_type])
        kv_tokens = min(keys_in(self.kv_share), (spare - (rows + 2) * slot_bytes) // max(1, token_bytes))
        is_roomy = spare - kv_tokens * token_bytes - (rows + 2) * slot_bytes >= FULL_PASS_BYTES
        return Capacity(rows, kv_tokens, (self if is_roomy else self.with_short_passes()).pass_tokens)
