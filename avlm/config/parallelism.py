"""How one copy of the model, a replica, is split over ranks."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from avlm.config.parts import Execution
from avlm.errors import RefusedError

SIZE_KEYS = ("tensor_model_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size")


class Share(NamedTuple):
    """One of several equal parts."""

    part: int = 0
    parts: int = 1

    def of(self, size: int, offset: int = 0) -> slice:
        return slice(offset + size * self.part // self.parts, offset + size * (self.part + 1) // self.parts)


@dataclass(frozen=True)
class Split:
    """A replica's sizes. As in Megatron, EP and ETP divide the routed experts, and TP the rest over the same ranks."""

    tp: int = 1
    ep: int = 1
    etp: int = 1
    rank: int = 0  # within the replica

    @property
    def size(self) -> int:
        return math.lcm(self.tp, self.ep * self.etp)

    @property
    def dense(self) -> Share:
        return Share(self.rank % self.tp, self.tp)

    @property
    def experts(self) -> Share:
        return Share(self.rank // self.etp % self.ep, self.ep)

    @property
    def expert_width(self) -> Share:
        return Share(self.rank % self.etp, self.etp)

    def __str__(self) -> str:
        return f"TP {self.tp}, EP {self.ep} and ETP {self.etp} take {self.size} ranks a replica"


WHOLE = Split()


def wants_split(execution: Execution) -> str | None:
    """The first setting that asks for the model to be split."""
    keys = [key for key in SIZE_KEYS if getattr(execution, key) > 1]
    if execution.fsdp_sharding_strategy == "optim_grads_params":
        keys.append("fsdp_sharding_strategy")
    return keys[0] if keys else None


def asked_split(execution: Execution) -> Split:
    return Split(*(getattr(execution, key) for key in SIZE_KEYS))


def replica_size(execution: Execution, ranks_on_node: int, nodes: int = 1) -> int:
    """A replica divides a node or is made of whole nodes, so that as few of its exchanges as possible leave one."""
    split, needed = asked_split(execution), nodes_of_a_replica(execution, ranks_on_node)
    if ranks_on_node % split.size and split.size % ranks_on_node:
        fitting = ", ".join(map(str, _divisors(ranks_on_node)))
        raise RefusedError(
            f"{split}, but a node has {ranks_on_node}. Use a multiple of {split.size} ranks, or choose TP and the "
            f"product of EP and ETP from {fitting}, or a multiple of {ranks_on_node} to span whole nodes."
        )
    if nodes % needed:
        raise RefusedError(
            f"{split}, but a node has {ranks_on_node}, so a replica needs {needed} nodes and the job has {nodes}. "
            f"Submit it with num_nodes a multiple of {needed}, use more ranks a node, or choose smaller sizes."
        )
    return ranks_on_node * needed if execution.fsdp_sharding_strategy == "optim_grads_params" else split.size


def nodes_of_a_replica(execution: Execution, ranks_on_node: int) -> int:
    return math.ceil(asked_split(execution).size / ranks_on_node)


def choose_split(execution: Execution, config: Any, ranks: int, rank: int) -> Split:
    """Checks the sizes against a NemotronH config, for the `rank` of a replica of `ranks`."""
    split = replace(asked_split(execution), rank=rank)
    possible = _possible_sizes(config)
    for key, sizes in zip(SIZE_KEYS, possible, strict=True):
        if getattr(execution, key) not in sizes:
            fitting = ", ".join(map(str, sizes))
            raise RefusedError(f"{execution.cite(key)} doesn't divide this model; it takes {fitting}")
    if execution.fsdp_sharding_strategy == "no_shard":
        return split

    # Gathering weights for every pass, as FSDP does, would cost more than the pass. Whole experts need the fewest
    # exchanges, and a pass is bound by reading weights, so everything else is split as far as it goes too.
    asked = (split.tp, split.ep, split.etp)
    tps, eps, etps = ([size] if size > 1 else sizes for size, sizes in zip(asked, possible, strict=True))
    experts = [(ep, etp) for ep in eps for etp in etps if ep * etp == ranks]
    if not experts:
        counts = sorted({ep * etp for ep in eps for etp in etps})[:8]
        raise RefusedError(
            f"{execution.cite('fsdp_sharding_strategy')} can't spread this model's experts over {ranks} ranks; "
            f"it can over {', '.join(map(str, counts))}"
        )
    return Split(max(tp for tp in tps if ranks % tp == 0), *max(experts), rank)


def _possible_sizes(config: Any) -> tuple[list[int], ...]:
    """For TP, EP and ETP. With more ranks than KV heads, each head is repeated."""
    widths = [config.n_groups, config.num_attention_heads, config.moe_shared_expert_intermediate_size]
    if "mlp" in config.layers_block_type:
        widths.append(config.intermediate_size)
    kv_heads = config.num_key_value_heads
    tps = [size for size in _divisors(math.gcd(*widths)) if kv_heads % size == 0 or size % kv_heads == 0]
    return tps, _divisors(config.n_routed_experts), _divisors(config.moe_intermediate_size)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
