"""What a batch job and a shell have in common: the container, Python and variables that a node runs with."""

import json
import sys
import uuid
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from avlm.config import shell_values
from avlm.config.environment import base_folder, explicit_names, slurm_job_id, variables
from avlm.config.launch import Launch
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.evals.judge.config import KEY_VARIABLE
from avlm.launch.slurm import enter
from avlm.launch.slurm.containers import choose_container
from avlm.launch.slurm.job_folder import JobFolder
from avlm.launch.slurm.library_folders import FOLDER_VARIABLES, cache_folders, input_folders
from avlm.launch.slurm.overlay import Overlay, own_requirements
from avlm.runs.files import require_writable, write_private, writing_to

_OFFLINE = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "LOCAL_FILES_ONLY")
_COMPILE_CACHES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "CUDA_CACHE_PATH": "cuda"}
_FINDS_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_ALLOCATION_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "TORCHELASTIC_")
_ALLOCATION_NAMES = (
    "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES", "TMPDIR", "TEMP", "TMP", "RANK", "WORLD_SIZE",
    "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "INSIDE_AVLM_INFERENCE_SESSION",
)  # fmt: skip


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
        caches = cache_folders(self.variables, self.workdir, can_make=job is not None)
        self.caches = [cache for cache in caches if cache != launch.cache_dir]  # each node may have its own
        folders = [self._package, launch.cache_dir, *self.caches, *input_folders(self.variables, self.workdir)]
        self.container = choose_container(launch, self.workdir, [*folders, *needed])
        self._overlay = self._plan_overlay()
        if not job or not launch.cache_dir.is_dir():  # a job may only read a cache that is ready
            require_writable(launch.cache_dir, "CACHE_DIR")
        self._python = launch.job_python or ("python3" if self.container else sys.executable)
        self.runs_this_python = not self.container and not launch.job_python
        if self.runs_this_python and find_spec("torch") is None:
            raise RefusedError(f"the job's {sys.executable} has no torch; set CONTAINER_IMAGE or JOB_PYTHON")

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
        with writing_to(self._launch.cache_dir, "CACHE_DIR"):
            self._launch.cache_dir.mkdir(parents=True, exist_ok=True)
            if self._overlay:
                self._overlay.download()

    def write(self, file: Path) -> None:
        """The file that `enter` reads. It is private, since launch.yaml may export a token."""
        given = self._launch.exported | self.variables
        plan = {
            "variables": without_judges_key(given) if self._job else given,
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


def inherited_environment(launch: Launch) -> dict[str, str]:
    """For sbatch and srun. From inside an allocation, its CPU binding and the like would break the new job."""
    stale = set(filter(_describes_an_allocation, variables)) if slurm_job_id() else set()
    return {name: value for name, value in variables.items() if name not in stale} | launch.exported


def without_judges_key(given: dict[str, str]) -> dict[str, str]:
    """A batch job never judges, and Slurm stores its variables."""
    return {name: value for name, value in given.items() if name != KEY_VARIABLE}


def _describes_an_allocation(name: str) -> bool:
    return name in _ALLOCATION_NAMES or (name.startswith(_ALLOCATION_PREFIXES) and name not in _FINDS_THE_CLUSTER)


def job_variables(launch: Launch, scratch: Path, is_batch: bool) -> dict[str, str]:
    """Defaults, each of which the user's own value replaces. `scratch` is on a node's own disk."""
    own = users_variables(launch)
    offline = next((own[name] for name in _OFFLINE if name in own), "1")
    defaults = {
        "HF_HOME": str(launch.cache_dir / "huggingface"),
        "XDG_CACHE_HOME": str(launch.cache_dir),
        **dict.fromkeys(_OFFLINE, offline),
        # On a shared disk, one node may read a kernel that another is still writing.
        **{name: str(scratch / folder) for name, folder in _COMPILE_CACHES.items()},
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONUNBUFFERED": "1",
    }
    if launch.backend == "automodel":
        defaults |= {"HF_ENABLE_PARALLEL_LOADING": "true", "HF_PARALLEL_LOADING_WORKERS": "2"}
        if is_batch:
            defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    # The folders are named again, as an image's own values would replace inherited ones.
    chosen = {name: own[name] for name in (*defaults, *FOLDER_VARIABLES) if name in own}
    return {"CACHE_DIR": str(launch.cache_dir)} | defaults | chosen


def users_variables(launch: Launch) -> dict[str, str]:
    """Not the defaults of a shell that we are in, nor the compile caches of a caller that lists its own variables."""
    passed_over = set(shell_values.unchanged(shell_values.ITS_DEFAULTS))
    if (listed := explicit_names()) is not None:
        passed_over |= _COMPILE_CACHES.keys() - listed
    inherited = {name: value for name, value in variables.items() if name not in passed_over}
    return {name: value for name, value in (inherited | launch.exported).items() if value}


def run_variables(launch: Launch) -> dict[str, str]:
    """For a run on this machine. In a shell, the defaults that follow from a launch file follow this one."""
    for_a_shell = job_variables(launch, Path(), is_batch=False)
    renewed = {"CACHE_DIR", *shell_values.unchanged(shell_values.ITS_DEFAULTS)} - _COMPILE_CACHES.keys()
    return launch.exported | {name: value for name, value in for_a_shell.items() if name in renewed}
