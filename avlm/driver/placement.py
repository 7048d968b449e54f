"""Chooses a rank's device, its dtype, and its place in a replica."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from avlm.config.environment import RankEnvironment, allocated_gpus, node_name
from avlm.config.parallelism import replica_size
from avlm.config.parts import Execution
from avlm.engine.replica import Replica
from avlm.errors import RefusedError, describe
from avlm.families.loaded import Placement


def choose_placement(execution: Execution, place: RankEnvironment, meet: Callable[[str, int], Any]) -> Placement:
    """`meet` gathers the ranks of a replica, given its name and size."""
    size = replica_size(execution, place.local_ranks, nodes=place.ranks // place.local_ranks)
    with naming_the_node():
        device = _device(execution, place.local_rank)
        _take(device)
    has_own_gpu = device.type == "cuda" and ":" not in execution.device
    rank = place.rank % size  # torchrun numbers each node's ranks in a row
    return Placement(
        device,
        getattr(torch, execution.dtype_on(is_gpu=device.type == "cuda")),
        Replica(size, rank, partial(meet, f"replica {place.rank - rank}", size), use_nccl=has_own_gpu),
        ranks_on_device=1 if has_own_gpu else place.local_ranks,
    )


def in_dtype(placement: Placement, execution: Execution) -> Placement:
    """For one run of a job, whose dtypes may differ."""
    return replace(placement, dtype=getattr(torch, execution.dtype_on(is_gpu=placement.device.type == "cuda")))


@contextmanager
def naming_the_node() -> Iterator[None]:
    """Around checks that the job's other nodes may well pass."""
    try:
        yield
    except RefusedError as error:
        raise RefusedError(f"node {node_name()}: {error}") from None


def _take(device: torch.device) -> None:
    """Computes something, since a GPU may be visible and yet be broken, taken, or unknown to this build of torch."""
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()
    except RuntimeError as error:
        raise RefusedError(
            f"torch {torch.__version__} can't compute on {device} ({describe(error)}). Use a build of torch that suits "
            "the device and its driver; if it is broken or in use, use another node"
        ) from None


def _device(execution: Execution, local_rank: int) -> torch.device:
    if execution.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        number = int(execution.device.partition(":")[2] or local_rank)
        if number >= (visible := torch.cuda.device_count()):
            raise RefusedError(f"GPU {number} is wanted, but only {visible} are visible; check ranks and device")
        return torch.device("cuda", number)
    if execution.device != "auto":
        raise RefusedError(f"{execution.cite('device')}, but torch {torch.__version__} finds no usable GPU")
    if allocation := allocated_gpus():
        raise RefusedError(
            f"GPUs were allocated ({allocation}), but torch {torch.__version__} can't use CUDA. "
            "Check the driver and the torch build, or set device: cpu to run without them."
        )
    return torch.device("cpu")
