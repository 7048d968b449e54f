"""An interactive shell on one node, in the environment that a batch job would have."""

import signal
import subprocess
import sys
import uuid

from avlm.config.launch import Launch
from avlm.errors import RefusedError
from avlm.launch.slurm.environment import NodeEnvironment, inherited_environment
from avlm.runs.files import writing_to

_JOB_NAMES = {"automodel": "avlm_infer_automodel_interactive", "megatron_bridge": "avlm_infer_mbridge_interactive"}


class Shell:
    """An interactive shell that is yet to be opened. Making one changes nothing on disk."""

    def __init__(self, launch: Launch) -> None:
        # The launch file also serves batch jobs, but a variable was meant for this command.
        if launch.num_nodes > 1 and launch.sources["num_nodes"].startswith("$"):
            raise RefusedError(f"{launch.cite('num_nodes')}, but a shell has one node; unset it, or use `avlm submit`")
        self._launch = launch
        self._node = NodeEnvironment(launch, [])
        self._node.variables |= {"INSIDE_AVLM_INFERENCE_SESSION": "1", "AVLM_INFERENCE_BACKEND": launch.backend}
        if launch.nproc_per_node:
            self._node.variables["NPROC_PER_NODE"] = str(launch.nproc_per_node)
        self._file = launch.cache_dir / f".shell-{uuid.uuid4().hex[:12]}.json"

    def command(self) -> list[str]:
        launch = self._launch
        name = launch.job_name or _JOB_NAMES[launch.backend]
        partitions = launch.partition or launch.single_node_partition or launch.partitions_for(1)
        return [
            *("srun", f"--job-name={name}"),
            *(f"--account={account}" for account in (launch.slurm_accounts or launch.accounts)[:1]),
            *([f"--partition={','.join(partitions)}"] if partitions else []),
            *("--nodes=1", "--ntasks=1", f"--time={launch.slurm_time_limit}"),
            *([f"--gpus={launch.gpus_per_node}"] if launch.gpus_per_node else []),
            *([f"--cpus-per-task={launch.cpus_per_node}"] if launch.cpus_per_node else []),
            *([f"--mem={launch.slurm_mem}"] if launch.is_set("slurm_mem") else []),
            *(["--exclusive"] if launch.use_exclusive and launch.is_set("use_exclusive") else []),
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
