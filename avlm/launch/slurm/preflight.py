"""Refuses on the login node, without torch, what a job would refuse only after its wait in the queue."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from avlm.config.environment import local_files_only
from avlm.config.settings import Settings
from avlm.data.dataset import Dataset
from avlm.errors import RefusedError
from avlm.inference.common import display
from avlm.inference.common.models.sources import find_sources
from avlm.runs.folder import run_to_resume
from avlm.runs.info import RUN_INFO, RunInfo

_FINDS_MODELS = ("HF_HOME", "HF_HUB_OFFLINE", "LOCAL_FILES_ONLY")


def check_inputs(settings: Settings, job_variables: Mapping[str, str]) -> None:
    os.environ.update({name: job_variables[name] for name in _FINDS_MODELS})  # to look where the job will
    with closing(Dataset(settings)) as dataset:
        if dataset.clips and not dataset.any_clip_exists():
            raise RefusedError(
                f"none of the {len(dataset.clips):,} clips exists, such as {dataset.clips[0].path}; "
                f"check {settings.cite('video_root')}"
            )
        paths = filter(None, (settings.model_path, settings.adapter_path))
        if not local_files_only() and not all(Path(path).is_absolute() for path in paths):
            return  # the job may download it, which is not a login node's work
        try:
            sources = find_sources(settings)
        except RefusedError as error:
            where = f" The job's is {job_variables['HF_HOME']}." if "HF_HOME" in str(error) else ""
            raise RefusedError(f"{error}{where}") from None
        display.show_inputs(settings, sources, dataset)
        if settings.resume:
            dtype: str = settings.dtype
            if dtype == "auto" and (settings.run_dir / RUN_INFO).exists():  # only the node knows what auto means
                dtype = RunInfo.read(settings.run_dir).dtype
            fingerprints = dataset.fingerprints | sources.fingerprints()
            info = RunInfo.describe(settings, len(dataset), len(dataset.clips), dtype, fingerprints)
            run_to_resume(settings.run_dir, info)
