"""The CPUs and memory that go with some of a node's GPUs. Unasked, Slurm gives a shell one CPU and little memory."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from avlm.config.environment import variables
from avlm.launch.slurm import commands

_USABLE = 0.9  # sinfo also counts the cores and memory that a site keeps for the system
_MODEST_CPUS, _MODEST_MEGABYTES = 4, 32 << 10  # for each GPU, where sinfo doesn't tell
_GPU_COUNT = re.compile(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)")  # gpu:8(S:0-1), or gpu:a100:4,gpu:v100:2


class Share(NamedTuple):
    """A part of a node."""

    cpus: int
    megabytes: int


def share_for(gpus: int, partitions: Sequence[str], is_whole_node: bool = False) -> Share:
    """In proportion to the GPUs, and no more than any node there that has them can give."""
    fitting = [(node, its_gpus) for node, its_gpus in _kinds_of_node(partitions) if its_gpus >= gpus]
    if not fitting:
        return Share(max(1, gpus) * _MODEST_CPUS, max(1, gpus) * _MODEST_MEGABYTES)
    parts = [(node, _USABLE * (1 if is_whole_node else gpus / its_gpus)) for node, its_gpus in fitting]
    cpus, megabytes = min(node.cpus * part for node, part in parts), min(node.megabytes * part for node, part in parts)
    return Share(max(1, int(cpus)), int(megabytes))


def megabytes_in(amount: str) -> int:
    """Of a value for --mem, such as 200G."""
    number = amount.upper().rstrip("KMGTB")
    unit = amount.upper().removeprefix(number).removesuffix("B") or "M"
    return (int(number) << 10 * "KMGT".index(unit)) >> 10


def _kinds_of_node(partitions: Sequence[str]) -> Iterator[tuple[Share, int]]:
    """Each with its number of GPUs. With no partition named, those of the one that srun would take."""
    named = partitions or variables.get("SLURM_PARTITION", "").replace(",", " ").split()
    try:
        listing = commands.kinds_of_node()
    except commands.SlurmUnreachableError:  # a dry run needs no Slurm
        return
    for partition, default, cpus, megabytes, gres in re.findall(r"(?m)^(.+?)(\*?)\|(\d+)\|(\d+)\|(.*)$", listing):
        if partition in named or (default and not named):
            yield Share(int(cpus), int(megabytes)), sum(map(int, _GPU_COUNT.findall(gres)))
