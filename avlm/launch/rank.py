"""A rank's process. It is given the launcher's scratch folder, any Slurm job's folder, and torchrun's process id."""

import sys
from contextlib import suppress
from pathlib import Path

from avlm.config.environment import RankEnvironment
from avlm.console import say, silence
from avlm.errors import ExitStatus, RunError
from avlm.launch.slurm.job_folder import JobFolder
from avlm.launch.slurm.libraries import require_same_libraries
from avlm.launch.torchrun import RESULT_FILE, SETTINGS_FILE
from avlm.processes import end_with_parent, interrupt_on_signals, interrupt_once_on_termination
from avlm.runs.files import publish_text
from avlm.runs.job import JobSpec
from avlm.runs.result import Result


def main(scratch: Path, job: Path | None = None) -> None:
    place = RankEnvironment.read()
    if place.rank > 0:
        silence()
    elif place.restarts:
        say("the ranks were restarted after a crash", style="yellow")
    spec = JobSpec.model_validate_json((scratch / SETTINGS_FILE).read_bytes())
    try:
        if job:  # a rank that is restarted after a crash imports its libraries anew
            require_same_libraries(JobFolder(job), spec)
        from avlm.inference.common.run_inference import run_inference

        result = Result(summary=run_inference(spec))
    except RunError as error:
        result = Result.of_error(error)
    # torchrun restarts on any status but 0, so an agreed ending goes by file.
    with suppress(OSError):  # the launcher reports a missing one
        publish_text(scratch / RESULT_FILE, result.model_dump_json())


if __name__ == "__main__":
    end_with_parent(int(sys.argv[-1]))  # torchrun gives each rank a session of its own, which a kill doesn't reach
    interrupt_on_signals()
    interrupt_once_on_termination()
    try:
        main(*map(Path, sys.argv[1:-1]))
    except KeyboardInterrupt:
        sys.exit(ExitStatus.STOPPED)
