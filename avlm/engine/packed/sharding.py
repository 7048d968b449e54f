"""Which part of each NemotronH weight a rank holds."""

import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from avlm.config.parallelism import Share, Split

Region = tuple[slice, ...]
_MIXER = re.compile(r"(?P<mixer>.*\.layers\.\d+\.mixer\.)(?:experts\.(?P<expert>\d+)\.)?(?P<name>.*)")


class Shard(NamedTuple):
    """A piece of a whole weight that one rank holds."""

    source: str  # a weight of the whole model
    source_region: Region = ()
    region: Region = ()  # where it goes in the rank's weight


def local_config(config: Any, split: Split) -> Any:
    """The config of a model that has one rank's widths. Its router still scores all experts."""
    local = copy.deepcopy(config)
    heads = ("mamba_num_heads", "n_groups", "num_attention_heads")
    for key in (*heads, "intermediate_size", "moe_shared_expert_intermediate_size"):
        setattr(local, key, getattr(config, key) // split.tp)
    local.num_key_value_heads = max(1, config.num_key_value_heads // split.tp)
    local.moe_intermediate_size //= split.etp
    return local


def shards_of(name: str, shape: tuple[int, ...], config: Any, split: Split) -> Iterator[Shard]:
    """What fills a rank's weight of this name and shape. An expert's weights are named by its number on the rank."""
    match = _MIXER.fullmatch(name)
    if match is None:
        yield Shard(name)
        return
    leaf, share = match["name"], split.dense
    if match["expert"]:
        number = split.experts.of(config.n_routed_experts).start + int(match["expert"])
        name, share = f"{match['mixer']}experts.{number}.{leaf}", split.expert_width
    module = leaf.removeprefix("shared_experts.").split(".")[0]

    if not shape:  # the scale of a whole matrix serves each part of it
        yield Shard(name)
    elif module in ("out_proj", "o_proj", "down_proj") and len(shape) == 2:
        yield Shard(name, (slice(None), share.of(shape[1] * share.parts)))
    elif module in ("k_proj", "v_proj"):
        copies = max(1, share.parts // config.num_key_value_heads)
        heads = Share(share.part // copies, share.parts // copies)
        yield Shard(name, (heads.of(shape[0] * heads.parts),))
    elif module in ("q_proj", "up_proj", "norm", "A_log", "D", "dt_bias"):
        yield Shard(name, (share.of(shape[0] * share.parts),))
    elif module in ("in_proj", "conv1d") and share.parts > 1:
        x, b = config.mamba_num_heads * config.mamba_head_dim, config.n_groups * config.ssm_state_size
        start = 0
        for height in (x, x, b, b, config.mamba_num_heads) if module == "in_proj" else (x, b, b):
            rows = slice(start // share.parts, (start + height) // share.parts)
            yield Shard(name, (share.of(height, start),), (rows,))
            start += height
    else:
        yield Shard(name)
