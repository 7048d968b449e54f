"""An interactive shell on one node, in the environment that a batch job would have."""

import signal
import subprocess
import sys
import uuid

from avlm.config import shell_values
from avlm.config.environment import variables
from avlm.config.launch import Launch, key_of
from avlm.errors import RefusedError
from avlm.launch.slurm.environment import NodeEnvironment, inherited_environment, users_variables
from avlm.launch.slurm.share import megabytes_in, share_for
from avlm.runs.files import writing_to

_JOB_NAMES = {"automodel": "avlm_infer_automodel_interactive", "megatron_bridge": "avlm_infer_mbridge_interactive"}


class Shell:
    """An interactive shell that is yet to be opened. Making one changes nothing on disk."""

    def __init__(self, launch: Launch) -> None:
        # The launch file also serves batch jobs, but a variable was meant for this command.
        if launch.num_nodes > 1 and launch.sources["num_nodes"].startswith("$"):
            raise RefusedError(f"{launch.cite('num_nodes')}, but a shell has one node; unset it, or use `avlm submit`")
        self._launch = launch
        self._partitions = launch.partition or launch.single_node_partition or launch.partitions_for(1)
        self._is_exclusive = launch.use_exclusive and launch.is_set("use_exclusive")
        self._cpus, self._memory = self._choose_resources()
        # With that variable, infer_interactive.sh reads the file again, from another folder and in the container.
        named = launch.file if variables.get("CLUSTER_PARAMS") else None
        self._node = NodeEnvironment(launch, [named.parent] if named and named.parent.name else [])
        self._node.variables |= self._list_own_variables()
        self._node.variables |= {"INSIDE_AVLM_INFERENCE_SESSION": "1", "AVLM_INFERENCE_BACKEND": launch.backend}
        if self._memory:  # sbatch says this to a job, but srun doesn't
            self._node.variables["SLURM_MEM_PER_NODE"] = str(megabytes_in(self._memory))
        if named:
            self._node.variables["CLUSTER_PARAMS"] = str(named)
        if launch.nproc_per_node:
            self._node.variables["NPROC_PER_NODE"] = str(launch.nproc_per_node)
        self._file = launch.cache_dir / f".shell-{uuid.uuid4().hex[:12]}.json"

    def _choose_resources(self) -> tuple[int | None, str | None]:
        """The CPUs and the memory. None leaves the choice to Slurm."""
        launch = self._launch
        cpus, memory = launch.cpus_per_node, launch.slurm_mem if launch.is_set("slurm_mem") else None
        if self._is_exclusive:  # the job then has all CPUs, but bash only those that srun asks for
            return cpus or share_for(launch.gpus_per_node, self._partitions, is_whole_node=True).cpus, launch.slurm_mem
        if not launch.gpus_per_node or (cpus and memory):
            return cpus, memory
        share = share_for(launch.gpus_per_node, self._partitions)
        return cpus or share.cpus, memory or (f"{share.megabytes}M" if share.megabytes else None)  # 0 would be all

    def _list_own_variables(self) -> dict[str, str]:
        """So that a launch file that is named later beats them."""
        launch, users = self._launch, users_variables(self._launch)
        from_file = shell_values.unchanged(shell_values.FROM_ITS_FILE)  # of a shell that we are in
        from_file |= {name: value for name, value in launch.exported.items() if name not in launch.typed}
        for field in ("cache_dir", "nproc_per_node"):
            if launch.sources.get(field) == str(launch.file):
                from_file[key_of(field)] = str(getattr(launch, field))
        defaults = {name: value for name, value in self._node.variables.items() if name not in users}
        defaults.pop("CACHE_DIR", None)
        return {
            shell_values.FROM_ITS_FILE: shell_values.listing(from_file),
            shell_values.ITS_DEFAULTS: shell_values.listing(defaults),
        }

    def describe(self) -> str:
        cpus = self._cpus or "Slurm's default"
        memory = {None: "Slurm's default", "0": "all"}.get(self._memory, self._memory)
        return (
            f"asking for GPUs: {self._launch.gpus_per_node}, CPUs: {cpus}, memory: {memory}. "
            "GPUS_PER_NODE, CPUS_PER_NODE and SLURM_MEM change that."
        )

    def command(self) -> list[str]:
        launch = self._launch
        name = launch.job_name or _JOB_NAMES[launch.backend]
        return [
            *("srun", f"--job-name={name}"),
            *(f"--account={account}" for account in (launch.slurm_accounts or launch.accounts)[:1]),
            *([f"--partition={','.join(self._partitions)}"] if self._partitions else []),
            *("--nodes=1", "--ntasks=1", f"--time={launch.slurm_time_limit}"),
            *([f"--gpus={launch.gpus_per_node}"] if launch.gpus_per_node else []),
            *([f"--cpus-per-task={self._cpus}"] if self._cpus else []),
            *([f"--mem={self._memory}"] if self._memory else []),
            *(["--exclusive"] if self._is_exclusive else []),
            *(f"--chdir={self._node.workdir}", "--export=ALL"),
            *(["--pty"] if sys.stdin.isatty() and sys.stdout.isatty() else []),
            *self._node.srun_arguments(self._file, container_name=name),
            "bash",
        ]

    def open(self) -> int:
        """Returns the shell's exit status."""
        self._node.prepare()
        try:
            with writing_to(self._launch.cache_dir, "CACHE_DIR"):
                self._node.write(self._file)
            with subprocess.Popen(self.command(), env=inherited_environment(self._launch)) as srun:
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends Ctrl-C to srun too
                try:
                    return srun.wait()
                finally:
                    srun.terminate()
        finally:
            self._file.unlink(missing_ok=True)
