"""A run on this machine: in this process, or with a rank for each GPU."""

import os

from avlm.config.parallelism import asked_split, replica_size
from avlm.config.rank_environment import RankEnvironment
from avlm.config.settings import Settings
from avlm.console import silence
from avlm.errors import RefusedError
from avlm.inference.common import display
from avlm.launch.torchrun import run_ranks
from avlm.runs.summary import Summary


def run_here(settings: Settings) -> Summary:
    place = RankEnvironment.read()
    if place.rank > 0:
        silence()
    display.show_settings(settings)
    if place.under_torchrun and settings.ranks not in (None, place.local_ranks):
        raise RefusedError(f"{settings.cite('ranks')}, but torchrun started {place.local_ranks} on this node")
    ranks = 1 if place.under_torchrun else ranks_here(settings)
    if not place.under_torchrun:
        replica_size(settings, ranks)  # refuses before any rank is started
    wants_restarts = settings.is_set("max_restarts") and settings.max_restarts > 0 and not place.under_torchrun
    if ranks > 1 or wants_restarts:
        summary = run_ranks(settings, ranks)
    else:
        from avlm.inference.common.run_inference import run_inference

        summary = run_inference(settings)
    display.show_summary(summary)
    return summary


def ranks_here(settings: Settings) -> int:
    return settings.ranks or _visible_gpus(settings) or asked_split(settings).size


def _visible_gpus(settings: Settings) -> int:
    if settings.device not in ("auto", "cuda") or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return 0
    import torch

    return torch.cuda.device_count()
