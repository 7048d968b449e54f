"""Refuses on the login node, without torch, what a job would refuse only after its wait in the queue."""

import os
from contextlib import closing
from importlib.metadata import entry_points
from pathlib import Path

from avlm.checks import quick
from avlm.config.environment import local_files_only
from avlm.config.keys import suggest
from avlm.config.spec import RunSpec
from avlm.console import warn
from avlm.data.dataset import Dataset
from avlm.driver import display
from avlm.errors import RefusedError
from avlm.families.sources import find_sources
from avlm.families.training import as_trained
from avlm.inference.common.models import BUILT_IN, ENTRY_POINT_GROUP
from avlm.launch.slurm.environment import NodeEnvironment

_FINDS_MODELS = ("HF_HOME", "HF_HUB_OFFLINE", "LOCAL_FILES_ONLY")


def check_inputs(spec: RunSpec, nodes: NodeEnvironment) -> None:
    os.environ.update({name: nodes.variables[name] for name in _FINDS_MODELS})  # to look where the job will
    _check_loader(spec, nodes)
    quick.require_writable_output(spec)
    if nodes.runs_this_python:
        quick.require_decoder(spec)
    with closing(Dataset(spec)) as dataset:
        dataset.require_some_clip(spec)
        quick.check_rows(spec, dataset)
        paths = filter(None, (spec.weights.model_path, spec.weights.adapter_path))
        if not local_files_only() and not all(Path(path).is_absolute() for path in paths):
            return  # the job may download it, which is not a login node's work
        try:
            sources = find_sources(spec)
        except RefusedError as error:
            where = f" The job's is {nodes.variables['HF_HOME']}." if "HF_HOME" in str(error) else ""
            raise RefusedError(f"{error}{where}") from None
        spec = as_trained(spec, sources)
        display.show_inputs(spec, sources, dataset)
        quick.require_resumable(spec, dataset, sources)


def _check_loader(spec: RunSpec, nodes: NodeEnvironment) -> None:
    known = [*BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names]
    if spec.weights.model_name in known:
        return
    if nodes.runs_this_python or suggest(spec.weights.model_name, known):
        raise RefusedError(f"{spec.cite('model_name')} is not a loader; use {', '.join(known)}")
    warn(f"{spec.cite('model_name')} is not a loader here, so the job's Python must have it as a plug-in")
