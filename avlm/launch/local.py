"""A job on this machine: in this process, or with a rank for each GPU."""

from functools import partial

from avlm.config.environment import RankEnvironment, variables
from avlm.config.parallelism import asked_split, replica_size
from avlm.config.spec import RunSpec
from avlm.console import silence
from avlm.driver import display
from avlm.errors import RefusedError
from avlm.inference.common.models import find_family
from avlm.launch.child import call_with
from avlm.launch.torchrun import run_ranks
from avlm.runs.job import JobSpec
from avlm.runs.summary import Summary


def run_here(job: JobSpec) -> Summary:
    spec, place = job.common, RankEnvironment.read()
    if place.rank > 0:
        silence()
    display.show_settings(job)
    for run in job.runs:
        find_family(run)  # refuses before any rank is started
    if place.under_torchrun and spec.execution.ranks not in (None, place.local_ranks):
        raise RefusedError(f"{spec.cite('ranks')}, but torchrun started {place.local_ranks} on this node")
    ranks = 1 if place.under_torchrun else ranks_here(spec)
    if not place.under_torchrun:
        replica_size(spec.execution, ranks)  # likewise
    wants_restarts = spec.is_set("max_restarts") and spec.execution.max_restarts > 0 and not place.under_torchrun
    if ranks > 1 or wants_restarts:
        summary = run_ranks(job, ranks)
    else:
        from avlm.inference.common.run_inference import run_inference

        summary = call_with(job.missing_variables(), partial(run_inference, job))
    display.show_summary(summary)
    return summary


def ranks_here(spec: RunSpec) -> int:
    return spec.execution.ranks or _visible_gpus(spec) or asked_split(spec.execution).size


def _visible_gpus(spec: RunSpec) -> int:
    if spec.execution.device not in ("auto", "cuda") or variables.get("CUDA_VISIBLE_DEVICES") == "":
        return 0
    import torch

    return torch.cuda.device_count()
