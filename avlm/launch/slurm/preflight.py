"""Refuses on the login node, without torch, what a job would refuse only after its wait in the queue."""

import os
from contextlib import closing
from importlib.metadata import entry_points
from pathlib import Path

from avlm.config.environment import local_files_only
from avlm.config.resolve import suggest
from avlm.config.settings import Settings
from avlm.console import warn
from avlm.data.dataset import Dataset
from avlm.errors import RefusedError
from avlm.inference.common import display
from avlm.inference.common.models import BUILT_IN, ENTRY_POINT_GROUP
from avlm.inference.common.models.sources import find_sources
from avlm.launch.slurm.environment import NodeEnvironment
from avlm.runs.folder import run_to_resume
from avlm.runs.info import RUN_INFO, RunInfo

_FINDS_MODELS = ("HF_HOME", "HF_HUB_OFFLINE", "LOCAL_FILES_ONLY")


def check_inputs(settings: Settings, nodes: NodeEnvironment) -> None:
    os.environ.update({name: nodes.variables[name] for name in _FINDS_MODELS})  # to look where the job will
    _check_loader(settings, nodes)
    with closing(Dataset(settings)) as dataset:
        dataset.require_some_clip(settings)
        paths = filter(None, (settings.model_path, settings.adapter_path))
        if not local_files_only() and not all(Path(path).is_absolute() for path in paths):
            return  # the job may download it, which is not a login node's work
        try:
            sources = find_sources(settings)
        except RefusedError as error:
            where = f" The job's is {nodes.variables['HF_HOME']}." if "HF_HOME" in str(error) else ""
            raise RefusedError(f"{error}{where}") from None
        display.show_inputs(settings, sources, dataset)
        if settings.resume:
            # Only the nodes know what the dtype `auto` means, and how many ranks share a replica.
            earlier = RunInfo.read(settings.run_dir) if (settings.run_dir / RUN_INFO).exists() else None
            dtype = earlier.dtype if earlier and settings.dtype == "auto" else settings.dtype
            fingerprints = dataset.fingerprints | sources.fingerprints()
            replica_size = earlier.replica_size if earlier else 1
            info = RunInfo.describe(settings, len(dataset), len(dataset.clips), dtype, fingerprints, replica_size)
            run_to_resume(settings.run_dir, info)


def _check_loader(settings: Settings, nodes: NodeEnvironment) -> None:
    known = [*BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names]
    if settings.model_name in known:
        return
    if nodes.runs_this_python or suggest(settings.model_name, known):
        raise RefusedError(f"{settings.cite('model_name')} is not a loader; use {', '.join(known)}")
    warn(f"{settings.cite('model_name')} is not a loader here, so the job's Python must have it as a plug-in")
