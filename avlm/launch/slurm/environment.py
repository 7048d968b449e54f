"""What a batch job and a shell have in common: the container, Python and variables that a node runs with."""

import json
import sys
import uuid
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from avlm.config.environment import base_folder
from avlm.config.launch import Launch
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.launch.folders import make_folder, require_writable, write_private, writing_to
from avlm.launch.slurm import enter
from avlm.launch.slurm.containers import choose_container
from avlm.launch.slurm.job_folder import JobFolder
from avlm.launch.slurm.overlay import Overlay, own_requirements
from avlm.launch.slurm.variables import job_variables


class NodeEnvironment:
    """What a node of a batch job, or else of a shell, runs with. Making one changes nothing on disk.

    `needed` are the folders that a container must see. A job runs its own copy of avlm, and a shell runs this one.
    """

    def __init__(self, launch: Launch, needed: Iterable[Path], job: JobFolder | None = None) -> None:
        self._launch, self._job = launch, job
        self._package = job.code / "avlm" if job else enter.PACKAGE
        self.workdir = launch.workdir or base_folder()
        if not self.workdir.is_dir():
            raise RefusedError(f"the job's working directory {self.workdir} does not exist; check WORKDIR")
        self.scratch = Path("/tmp", f"avlm-{uuid.uuid4().hex[:12]}")
        self.variables = job_variables(launch, self.scratch, is_batch=job is not None)
        caches = [launch.cache_dir, *filter(Path.is_dir, [Path(self.variables["HF_HOME"]).absolute()])]
        self.container = choose_container(launch, self.workdir, [self._package, *caches, *needed])
        self._overlay = self._plan_overlay()
        if not job or not launch.cache_dir.is_dir():  # a job may only read a cache that is ready
            require_writable(launch.cache_dir, "CACHE_DIR")
        self._python = launch.job_python or ("python3" if self.container else sys.executable)
        self.runs_this_python = not self.container and not launch.job_python
        if self.runs_this_python and find_spec("torch") is None:
            raise RefusedError(
                f"the job would run {sys.executable}, which has no torch; set CONTAINER_IMAGE or JOB_PYTHON"
            )

    def _plan_overlay(self) -> Overlay | None:
        launch = self._launch
        if self.container and launch.container_overlay:
            if ":" in str(launch.cache_dir):
                raise RefusedError(f"{launch.cite('cache_dir')} holds a colon, so PYTHONPATH can't name the overlay")
            return Overlay.plan(launch, self.container.image, [*own_requirements(), *launch.overlay_packages])
        if self.container and launch.overlay_packages:
            warn(f"{launch.cite('overlay_packages')} has no effect with {launch.cite('container_overlay')}")
        return None

    def prepare(self) -> None:
        make_folder(self._launch.cache_dir, "CACHE_DIR")
        if self._overlay:
            with writing_to(self._overlay.wheels.parent, "CACHE_DIR"):
                self._overlay.download()

    def write(self, file: Path) -> None:
        """The file that `enter` reads. It is private, since launch.yaml may export a token."""
        plan = {
            "variables": self._launch.exported | self.variables,
            "in_container": self.container is not None,
            "overlay": self._overlay and self._overlay.model_dump(mode="json"),
            "scratch": str(self.scratch),
            "refusal_file": self._job and str(self._job.refusal),
        }
        write_private(file, json.dumps(plan, indent=2).encode())

    def srun_arguments(self, file: Path, container_name: str | None = None) -> list[str]:
        """What goes between srun's own options and the command."""
        container = self.container.srun_arguments(container_name) if self.container else []
        # srun would look for a bare name on the node's PATH, and not the image's.
        return [*container, "/usr/bin/env", self._python, str(self._package / "launch/slurm/enter.py"), str(file)]
