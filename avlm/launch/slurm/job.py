"""A batch job before it is submitted: its options, its script and its log folder."""

import re
import shlex
import subprocess
import sys
import uuid
from datetime import datetime
from pathlib import Path

import jinja2
import yaml

from avlm.checkpoints.steps import step_folder, step_of
from avlm.config.environment import base_folder
from avlm.config.launch import Launch
from avlm.config.parallelism import replica_size
from avlm.config.spec import RunSpec
from avlm.console import warn
from avlm.data.readers.benchmarks import folders_beside
from avlm.errors import ExitStatus, RefusedError
from avlm.inference.common.models import find_family
from avlm.launch.slurm import job_folder
from avlm.launch.slurm.environment import NodeEnvironment
from avlm.launch.slurm.libraries import HOW_TO_GO_ON, take_snapshot
from avlm.processes import child_environment
from avlm.runs.files import require_writable, write_private, writing_to
from avlm.runs.heartbeat import STATUS
from avlm.runs.job import JobSpec

DEFAULT_LOGS_DIR = "avlm/inference/logs"
_TEMPLATE = Path(__file__).with_name("job.sh.jinja")


class BatchJob:
    """A job that is yet to be submitted. Making one changes nothing on disk."""

    def __init__(self, spec: JobSpec, launch: Launch, score: bool = False) -> None:
        self.spec, self.launch, self.score = spec, launch, score
        self.accounts: tuple[str | None, ...] = launch.accounts or (None,)
        self._label = re.sub(r"[/\\\x00-\x1f]", "_", spec.name)
        self.logs_dir = launch.logs_dir or new_logs_dir(self._label)
        if "\\" in str(self.logs_dir):
            raise RefusedError(f"Slurm can't write a log to {self.logs_dir}, as it holds a backslash; set LOGS_DIR")
        require_writable(self.logs_dir, "LOGS_DIR")
        # Several submissions may share one LOGS_DIR.
        self.folder = job_folder.JobFolder(self.logs_dir / f"job_{uuid.uuid4().hex[:12]}")
        self.nodes = NodeEnvironment(launch, [self.logs_dir, spec.folder, *_inputs_of(spec)], self.folder)
        for run in spec.runs:
            find_family(run, self.nodes.runs_this_python)
        self.ranks_per_node = _ranks_per_node(spec.common, launch)
        if not launch.use_exclusive:
            _warn_of_defaults_on_a_shared_node(launch)

    def name(self, account: str | None) -> str:
        return self.launch.job_name or "-".join(filter(None, ["avlm-infer", self._label, account]))

    def log(self, job_id: str) -> Path:
        return self.logs_dir / f"slurm_{job_id}.out"

    def sbatch_options(self, account: str | None) -> list[str]:
        """For the command line, where they beat a user's SBATCH_* variables as #SBATCH lines would not."""
        launch = self.launch
        partitions = launch.partitions_for(launch.num_nodes)
        log = f"{str(self.logs_dir).replace('%', '%%')}/slurm_%j.out"
        return [
            f"--job-name={self.name(account)}",
            *([f"--account={account}"] if account else []),
            *([f"--partition={','.join(partitions)}"] if partitions else []),
            f"--nodes={launch.num_nodes}",
            "--ntasks-per-node=1",
            *([f"--gpus-per-node={launch.gpus_per_node}"] if launch.gpus_per_node else []),
            f"--cpus-per-task={launch.cpus_per_node}" if launch.cpus_per_node else "--overcommit",
            *(["--exclusive"] if launch.use_exclusive else []),
            f"--mem={launch.slurm_mem}",
            f"--time={launch.slurm_time_limit}",
            f"--signal=B:USR1@{launch.warning_seconds}",
            "--requeue" if launch.max_requeues else "--no-requeue",
            f"--chdir={self.nodes.workdir}",
            f"--output={log}",
            f"--error={log}",
            "--open-mode=append",
            "--export=ALL",
        ]

    def script(self) -> str:
        launch = self.launch
        srun_arguments = [
            *(f"--nodes={launch.num_nodes}", f"--ntasks={launch.num_nodes}", "--ntasks-per-node=1"),
            *([f"--cpus-per-task={launch.cpus_per_node}"] if launch.cpus_per_node else []),
            *("--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL", "--label"),
            *(["--wait=0"] if self.score else []),  # a site's WaitTime would kill the first node once the others end
            *self.nodes.srun_arguments(self.folder.environment),
            *("python", "-P", "-m", "avlm.launch.slurm.node"),
            *(f"--ranks={self.ranks_per_node}", f"--port={launch.master_port}", f"--scratch={self.nodes.scratch}"),
            *(["--score"] if self.score else []),
        ]
        commands = [
            " \\\n  ".join(map(shlex.quote, ["sbatch", *self.sbatch_options(account), str(self.folder.script)]))
            for account in self.accounts
        ]
        templates = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
        templates.filters["quote"] = lambda value: shlex.quote(str(value))
        return templates.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
            submitted_with="\n".join(commands).splitlines(),
            srun_arguments=srun_arguments,
            job=self,
            launch=launch,
            names=job_folder,
            HOW_TO_GO_ON=HOW_TO_GO_ON,
            **{status.name: int(status) for status in ExitStatus},
        )

    def write(self) -> None:
        """Freezes all that the job reads, so that later edits don't reach it."""
        self.nodes.prepare()
        with writing_to(self.spec.folder, "base_output_dir"):
            (self.spec.folder / STATUS).mkdir(parents=True, exist_ok=True)
        with writing_to(self.logs_dir, "LOGS_DIR"):
            self.folder.path.mkdir(parents=True)
            take_snapshot(self.folder.code)
            self.folder.script.write_text(self.script(), encoding="utf-8")
            self.folder.settings.write_text(self.spec.model_dump_json(indent=2))
            self.nodes.write(self.folder.environment)
            self._copy_config(self.logs_dir / "submitted_config")
        if self.nodes.runs_this_python:
            self._record_libraries()

    def _copy_config(self, copies: Path) -> None:
        """For people to read. The job doesn't."""
        copies.mkdir(exist_ok=True)
        common, sweep = self.spec.common.with_value("inference_name", self.spec.name), self.spec.sweep
        chosen = {
            key: value for key, value in common.by_key().items() if common.is_set(key) or key == "base_output_dir"
        }
        if sweep:
            varied = {key: list(dict.fromkeys(cell.values[key] for cell in sweep.cells)) for key in sweep.varied}
            chosen = {key: value for key, value in chosen.items() if key not in varied} | {"vary": varied}
        (copies / "inference.yaml").write_bytes(yaml.safe_dump(chosen, sort_keys=False, encoding="utf-8"))
        if self.launch.file and self.launch.file != copies / "launch_local.yaml":
            write_private(copies / "launch_local.yaml", self.launch.file.read_bytes())

    def _record_libraries(self) -> None:
        """In a new process, since the launch file may change where Python looks."""
        command = [sys.executable, "-P", "-m", "avlm.launch.slurm.libraries", str(self.folder.path)]
        done = subprocess.run(command, env=child_environment(), cwd=self.nodes.workdir, capture_output=True, text=True)
        if done.returncode:
            raise RefusedError(f"{sys.executable} fails in the job's environment:\n{done.stderr.strip()}")


def new_logs_dir(name: str, parent: Path | None = None) -> Path:
    return (parent or base_folder() / DEFAULT_LOGS_DIR) / f"{name}_{datetime.now():%Y%m%d_%H%M%S}"


def _warn_of_defaults_on_a_shared_node(launch: Launch) -> None:
    unset = {}
    if not launch.is_set("slurm_mem"):
        unset["SLURM_MEM"] = "all its memory"
    if not launch.cpus_per_node:
        unset["CPUS_PER_NODE"] = "one CPU"
    if unset:
        warn(f"on a shared node, set {' and '.join(unset)}, or the job asks for {' and '.join(unset.values())}")


def _ranks_per_node(spec: RunSpec, launch: Launch) -> int:
    if spec.execution.ranks and launch.nproc_per_node not in (None, spec.execution.ranks):
        raise RefusedError(f"{spec.cite('ranks')} and {launch.cite('nproc_per_node')} disagree; remove one")
    ranks = spec.execution.ranks or launch.nproc_per_node or launch.gpus_per_node or 1
    if spec.execution.device in ("auto", "cuda") and 0 < launch.gpus_per_node < ranks:
        raise RefusedError(f"{ranks} ranks on a node need as many GPUs, not {launch.cite('gpus_per_node')}")
    if spec.execution.device.startswith("cuda") and not launch.gpus_per_node:
        raise RefusedError(f"{spec.cite('device')} needs GPUs, not {launch.cite('gpus_per_node')}")
    replica_size(spec.execution, ranks, launch.num_nodes)  # refuses a split that doesn't fit the nodes
    return ranks


def _inputs_of(spec: JobSpec) -> list[Path]:
    inputs: dict[Path, None] = {}
    for run in spec.runs:
        data, models = run.data.data_path, map(run.value, ("model_path", "adapter_path", "shown_like", "hf_model_path"))
        folders = [Path(path) for path in models if path]
        if spec.sweep:  # a container doesn't start without a folder that it mounts, and training deletes old steps
            folders = [path if step_of(path) is None else step_folder(path).parent for path in folders]
        folders += folders_beside(run.data)
        inputs |= dict.fromkeys([data.parent, data.resolve().parent, run.data.video_root, *folders])
    # Hub ids are relative, and a video_root of / only says that the rows' paths are absolute.
    return [path for path in inputs if path.is_absolute() and path.name and path.exists()]
