"""A rank's process. It is given the launcher's scratch folder, any Slurm job's folder, and torchrun's process id."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from avlm.config.environment import RankEnvironment, node_name
from avlm.console import say, silence
from avlm.errors import ExitStatus, RefusedError, RunError
from avlm.launch.slurm.job_folder import JobFolder
from avlm.launch.slurm.libraries import require_same_libraries
from avlm.launch.torchrun import RESULT_FILE, SETTINGS_FILE
from avlm.processes import end_with_parent, interrupt_on_signals, interrupt_once_on_termination
from avlm.runs.files import publish_text
from avlm.runs.job import JobSpec
from avlm.runs.result import Result


def main(scratch: Path, job: Path | None = None) -> Result:
    place = RankEnvironment.read()
    if place.rank > 0:
        silence()
    elif place.restarts:
        say("the ranks were restarted after a crash", style="yellow")
    spec = JobSpec.model_validate_json((scratch / SETTINGS_FILE).read_bytes())
    try:
        if job:  # a rank that is restarted after a crash imports its libraries anew
            _require_same_libraries(JobFolder(job), spec, place)
        from avlm.inference.common.run_inference import run_inference

        result = Result(summary=run_inference(spec))
    except RunError as error:
        result = Result.of_error(error)
    # torchrun restarts on any status but 0, so an agreed ending goes by file.
    with suppress(OSError):  # the launcher reports a missing one
        publish_text(scratch / RESULT_FILE, result.model_dump_json())
    return result


def _require_same_libraries(job: JobFolder, spec: JobSpec, place: RankEnvironment) -> None:
    try:
        require_same_libraries(job, spec)
    except RefusedError as error:
        if place.ranks > place.local_ranks:  # other nodes may pass, and would wait for this one for ever
            print(f"error: {error}", file=sys.stderr)
            job.leave_cause(error.status, f"node {node_name()}: {error}")
            os.kill(os.getppid(), signal.SIGTERM)  # torchrun's end fails this node, and srun then ends the others
        raise


if __name__ == "__main__":
    end_with_parent(int(sys.argv[-1]))  # torchrun gives each rank a session of its own, which a kill doesn't reach
    interrupt_on_signals()
    interrupt_once_on_termination()
    try:
        if main(*map(Path, sys.argv[1:-1])).status == ExitStatus.REFUSED:
            sys.stdout.flush()
            os._exit(0)  # a broken GPU or an exchange that hangs could make an orderly exit hang, or crash and restart
    except KeyboardInterrupt:
        sys.exit(ExitStatus.STOPPED)
