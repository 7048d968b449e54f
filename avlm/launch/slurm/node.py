"""The task that srun starts on each node of a batch job.

It exits with 0 after any ending that the ranks agreed on, and node 0 leaves the real status in a file. Any other exit
makes srun kill the remaining nodes, which would otherwise wait for this one.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from pydantic import ValidationError

from avlm.config.environment import variables
from avlm.console import say, warn
from avlm.driver import display
from avlm.errors import ExitStatus, RefusedError, RunError, StoppedError
from avlm.launch.slurm.job_folder import AGREED_STATUS, PORT, STOP, JobFolder
from avlm.launch.slurm.libraries import require_same_libraries
from avlm.launch.torchrun import run_ranks
from avlm.processes import child_environment, interrupt_on_signals
from avlm.runs.job import JobSpec
from avlm.runs.summary import Summary


def run_node(start: Path, ranks: int, address: str, port: int, score: bool) -> None:
    """`start` is the folder of this start of the job."""
    node, nodes = int(variables["SLURM_PROCID"]), int(variables["SLURM_NTASKS"])
    job = JobFolder(start.parent)
    spec = _frozen_settings(job)
    require_same_libraries(job, spec)
    from avlm.launch.slurm.meeting import meet  # only now, as a changed torch may fail to import

    if node == 0:
        display.show_settings(spec)
    ending: Summary | RunError
    with meet(start / PORT, address, port, node, nodes) as rendezvous:
        try:
            ending = run_ranks(spec, ranks, rendezvous, job, start / STOP)
        except (RefusedError, StoppedError) as error:
            ending = error
    if node == 0:
        (start / AGREED_STATUS).write_text(f"{_report(ending, job):d}\n")
        if score and isinstance(ending, Summary):
            _score(spec)


def _frozen_settings(job: JobFolder) -> JobSpec:
    try:
        return JobSpec.model_validate_json(job.settings.read_bytes())
    except ValidationError as error:
        problem = error.errors()[0]
        raise RefusedError(
            f"this avlm can't use {job.settings} ({' '.join(map(str, problem['loc']))}: {problem['msg']}). "
            "Submit the job again, with RESUME=1 to keep its rows."
        ) from None


def _score(spec: JobSpec) -> None:
    """After the status is written and in processes of their own, so that nothing here can fail or requeue the job."""
    for command in ("score", "compare" if spec.sweep else "report"):
        say(f"running avlm {command}")
        done = subprocess.run([sys.executable, "-P", "-m", "avlm", command, spec.folder], env=child_environment())
        if done.returncode:
            warn(f"avlm {command} ended with status {done.returncode}; the predictions are unharmed")


def _report(ending: Summary | RunError, job: JobFolder) -> ExitStatus:
    if isinstance(ending, RunError):
        say(f"error: {ending}")
        job.leave_cause(ending.status, str(ending))
        return ending.status
    display.show_summary(ending)
    return ending.exit_status


def main() -> ExitStatus:
    parser = argparse.ArgumentParser()
    for name, kind in {"--start": Path, "--ranks": int, "--address": str, "--port": int, "--scratch": Path}.items():
        parser.add_argument(name, type=kind, required=True)
    parser.add_argument("--score", action="store_true")
    given = parser.parse_args()
    interrupt_on_signals()
    try:
        run_node(given.start, given.ranks, given.address, given.port, given.score)
    except KeyboardInterrupt:
        return ExitStatus.STOPPED
    except RunError as error:
        return _report(error, JobFolder(given.start.parent))
    finally:
        shutil.rmtree(given.scratch, ignore_errors=True)
    return ExitStatus.DONE


if __name__ == "__main__":
    sys.exit(main())
