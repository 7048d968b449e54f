"""Runs torchrun for one node's ranks, and turns their ending into a summary or an error."""

import os
import signal
import sys
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from avlm.config.environment import LAUNCH_ID, STOP_FILE, variables
from avlm.errors import RunError
from avlm.launch.cells import with_latest_pinned
from avlm.launch.child import call_in_child
from avlm.launch.slurm.job_folder import JobFolder
from avlm.processes import interrupt_once_on_termination, usable_cores
from avlm.runs.files import writing_to
from avlm.runs.job import JobSpec
from avlm.runs.result import Result
from avlm.runs.summary import Summary

SETTINGS_FILE = "settings.json"
RESULT_FILE = "result.json"
ROWS_ARE_SAVED = "The rows so far are saved, and --resume goes on."
JOIN_SECONDS = 30 * 60  # another node may still be unpacking its container


@dataclass(frozen=True)
class Rendezvous:
    """Where the nodes of a job meet."""

    nodes: int = 1
    address: str = "127.0.0.1"
    port: int = 0  # any free one
    is_host: bool = True  # false if the store there is up already
    own_address: str = "127.0.0.1"  # by which the other nodes reach this one


def run_ranks(
    spec: JobSpec,
    ranks: int,
    rendezvous: Rendezvous | None = None,
    job: JobFolder | None = None,
    stop_file: Path | None = None,
) -> Summary:
    """Starts `ranks` ranks on this node, again after a crash, and returns or raises what they agreed on.

    The attempts of one Slurm `job` resume each other. When `stop_file` appears, the ranks end with `StoppedError`.
    """
    meeting, pinned = rendezvous or Rendezvous(), spec.with_each(with_latest_pinned)
    launch_id = job.launch_id if job else uuid.uuid4().hex
    own = spec.missing_variables() | {
        LAUNCH_ID: launch_id,
        "OMP_NUM_THREADS": variables.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // ranks)),
    }
    if stop_file:
        own[STOP_FILE] = str(stop_file)
    with ExitStack() as held:  # the ranks get their settings, and tell how they ended, through a scratch folder
        with writing_to(Path(tempfile.tempdir or variables.get("TMPDIR") or "/tmp"), "TMPDIR"):
            scratch = held.enter_context(tempfile.TemporaryDirectory(prefix="avlm-ranks-"))
            Path(scratch, SETTINGS_FILE).write_text(pinned.model_dump_json(indent=2))
        arguments = [
            f"--nnodes={meeting.nodes}",
            f"--nproc-per-node={ranks}",
            f"--max-restarts={spec.common.execution.max_restarts}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={meeting.address}:{meeting.port}",
            f"--rdzv-id={launch_id}",
            f"--rdzv-conf=is_host={meeting.is_host},read_timeout=600,join_timeout={JOIN_SECONDS}",
            f"--log-dir={scratch}",
            f"--local-addr={meeting.own_address}",
            *("--no-python", sys.executable, "-P", "-m", "avlm.launch.rank", scratch),
            *([str(job.path)] if job else []),
        ]
        call_in_child(partial(_torchrun, arguments), own)
        result = Path(scratch, RESULT_FILE)
        if not result.exists():
            raise RunError(f"the ranks left no result in {scratch}; check that TMPDIR has room. {ROWS_ARE_SAVED}")
        return Result.model_validate_json(result.read_bytes()).unwrap()


def _torchrun(arguments: list[str]) -> None:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    options = torchrun.parse_args([*arguments, str(os.getpid())])
    options.signals_to_handle = "SIGQUIT"  # with torchrun's handler, a second SIGTERM would cut the ranks' ending short
    try:
        interrupt_once_on_termination(SignalException("asked to end", signal.SIGTERM))
        torchrun.run(options)
    except SignalException:
        raise KeyboardInterrupt from None
    except RendezvousError as error:
        raise RunError(f"lost the other nodes ({type(error).__name__}); the log says why. {ROWS_ARE_SAVED}") from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise RunError(
            f"rank {rank} ended with status {failure.exitcode}, and the {options.max_restarts} restarts of "
            f"max_restarts are used up. {ROWS_ARE_SAVED}"
        ) from None
