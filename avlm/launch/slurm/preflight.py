"""Refuses on the login node, without torch, what a job would refuse only after its wait in the queue."""

import os
from contextlib import closing
from importlib.metadata import entry_points
from pathlib import Path

from avlm.config.environment import local_files_only
from avlm.config.keys import suggest
from avlm.config.settings import Settings
from avlm.console import warn
from avlm.data.dataset import Dataset
from avlm.errors import RefusedError
from avlm.inference.common import display
from avlm.inference.common.checks import quick
from avlm.inference.common.models import BUILT_IN, ENTRY_POINT_GROUP
from avlm.inference.common.models.sources import find_sources
from avlm.inference.common.models.training import as_trained
from avlm.launch.slurm.environment import NodeEnvironment

_FINDS_MODELS = ("HF_HOME", "HF_HUB_OFFLINE", "LOCAL_FILES_ONLY")


def check_inputs(settings: Settings, nodes: NodeEnvironment) -> None:
    os.environ.update({name: nodes.variables[name] for name in _FINDS_MODELS})  # to look where the job will
    _check_loader(settings, nodes)
    quick.require_writable_output(settings)
    if nodes.runs_this_python:
        quick.require_decoder(settings)
    with closing(Dataset(settings)) as dataset:
        dataset.require_some_clip(settings)
        quick.check_rows(settings, dataset)
        paths = filter(None, (settings.model_path, settings.adapter_path))
        if not local_files_only() and not all(Path(path).is_absolute() for path in paths):
            return  # the job may download it, which is not a login node's work
        try:
            sources = find_sources(settings)
        except RefusedError as error:
            where = f" The job's is {nodes.variables['HF_HOME']}." if "HF_HOME" in str(error) else ""
            raise RefusedError(f"{error}{where}") from None
        settings = as_trained(settings, sources)
        display.show_inputs(settings, sources, dataset)
        quick.require_resumable(settings, dataset, sources)


def _check_loader(settings: Settings, nodes: NodeEnvironment) -> None:
    known = [*BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names]
    if settings.model_name in known:
        return
    if nodes.runs_this_python or suggest(settings.model_name, known):
        raise RefusedError(f"{settings.cite('model_name')} is not a loader; use {', '.join(known)}")
    warn(f"{settings.cite('model_name')} is not a loader here, so the job's Python must have it as a plug-in")
