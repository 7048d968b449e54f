"""The process that torchrun starts for each rank. Its argument is the launcher's scratch folder."""

import signal
import sys
from pathlib import Path

from avlm.config.rank_environment import RankEnvironment
from avlm.config.settings import Settings
from avlm.console import say, silence
from avlm.errors import ExitStatus, RunError
from avlm.launch.torchrun import RESULT_FILE, SETTINGS_FILE
from avlm.processes import interrupt_on_signals
from avlm.runs.files import publish
from avlm.runs.result import Result


def main(scratch: Path) -> None:
    place = RankEnvironment.read()
    if place.rank > 0:
        silence()
    if place.restarts:
        say("the ranks were restarted after a crash", style="yellow")
    from avlm.inference.common.run_inference import run_inference

    try:
        result = Result(summary=run_inference(Settings.model_validate_json((scratch / SETTINGS_FILE).read_bytes())))
    except RunError as error:
        result = Result.of_error(error)
    # torchrun restarts on any status but 0, so an agreed ending goes by file.
    with publish(scratch / RESULT_FILE) as file:
        file.write(result.model_dump_json().encode())


def interrupt_once_on_termination() -> None:
    """Both Slurm and torchrun send SIGTERM. If the second killed the rank, its clips would be blamed for a crash."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)


if __name__ == "__main__":
    interrupt_on_signals()
    interrupt_once_on_termination()
    try:
        main(Path(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit(ExitStatus.STOPPED)
