"""Slurm's command-line tools. sacct is never used, because many clusters have no accounting database."""

import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from avlm.config.environment import variables
from avlm.errors import RefusedError, RunError

QUERY_SECONDS = 30
_ENDED = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
)  # fmt: skip


class SlurmUnreachableError(RunError):
    """Slurm gave no answer, which says nothing about any job."""


class QueueEntry(NamedTuple):
    """A job as squeue lists it."""

    job_id: str
    state: str
    reason: str
    nodes: str
    time_left: str
    name: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def find_program(name: str) -> str | None:
    return shutil.which(name, path=variables.get("PATH"))


def require(program: str) -> None:
    if not find_program(program):
        raise RefusedError(f"{program} was not found; use a Slurm login node, or `avlm run` for this machine")


def sbatch(arguments: Sequence[str], environment: Mapping[str, str]) -> str:
    """Returns the job's id."""
    done = subprocess.run(["sbatch", "--parsable", *arguments], env=environment, capture_output=True, errors="replace")
    if done.returncode or not done.stdout.strip():
        raise RefusedError(f"Slurm refused the job: {done.stderr.strip() or 'sbatch gave no job id'}")
    return done.stdout.split()[-1].partition(";")[0]  # a site's wrapper may print a banner first


def queue(job_ids: Sequence[str]) -> dict[str, QueueEntry]:
    """Those of the jobs that Slurm still knows. It forgets a job some minutes after its end."""
    if not job_ids:
        return {}
    done = _ask("squeue", "--noheader", "--states=all", f"--jobs={','.join(job_ids)}", "--format=%i|%T|%r|%N|%L|%j")
    if done.returncode and "Invalid job id" not in done.stderr:
        raise SlurmUnreachableError(f"squeue failed: {done.stderr.strip()}")
    rows = [line.split("|", 5) for line in done.stdout.splitlines()]
    return {row[0]: QueueEntry(*row) for row in rows if len(row) == len(QueueEntry._fields)}


def cancel(job_ids: Sequence[str]) -> None:
    if job_ids and (done := _ask("scancel", "--quiet", *job_ids)).returncode:
        raise SlurmUnreachableError(f"could not cancel {' '.join(job_ids)}: {done.stderr.strip()}")


def has_pyxis() -> bool:
    return "--container-image" in _ask("srun", "--help").stdout  # stock Slurm has an unrelated --container


def kinds_of_node() -> str:
    """A line for each: its partition (with * if that is the default), CPUs, megabytes and GRES, between bars."""
    return _ask("sinfo", "--noheader", "--exact", "--all", "--format=%P|%c|%m|%G").stdout


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    filters = ("SQUEUE_", "SCANCEL_", "SINFO_")  # a user's SQUEUE_PARTITION and the like would hide jobs or nodes
    environment = {name: value for name, value in variables.items() if not name.startswith(filters)}
    try:
        return subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=QUERY_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmUnreachableError(f"{command[0]} failed: {error}") from None
