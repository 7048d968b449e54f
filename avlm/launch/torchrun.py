"""Runs torchrun for one node's ranks, and turns their ending into a summary or an error."""

import os
import signal
import socket
import sys
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from avlm.config.environment import LAUNCH_ID, STOP_FILE, STORE, variables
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
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Rendezvous:
    """Where the store is that a job's nodes and ranks share."""

    address: str
    port: int
    nodes: int = 1
    own_address: str = LOOPBACK  # by which the other nodes reach this one

    @property
    def endpoint(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"


def serve_store(listener: socket.socket, address: str) -> Any:
    """It lasts as long as the result. Given no socket, torch would listen on every interface."""
    from torch.distributed import TCPStore

    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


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
    pinned = spec.with_each(with_latest_pinned)
    launch_id = job.launch_id if job else uuid.uuid4().hex
    own = spec.missing_variables() | {
        LAUNCH_ID: launch_id,
        "OMP_NUM_THREADS": variables.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // ranks)),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # or torchrun opens a second port for the ranks
    }
    if stop_file:
        own[STOP_FILE] = str(stop_file)
    with ExitStack() as held:  # the ranks get their settings, and tell how they ended, through a scratch folder
        with writing_to(Path(tempfile.tempdir or variables.get("TMPDIR") or "/tmp"), "TMPDIR"):
            scratch = held.enter_context(tempfile.TemporaryDirectory(prefix="avlm-ranks-"))
            Path(scratch, SETTINGS_FILE).write_text(pinned.model_dump_json(indent=2))
        listener = None
        if not (meeting := rendezvous):  # torchrun's process serves the store, which spares this one importing torch
            server = held.enter_context(socket.create_server((LOOPBACK, 0)))
            server.set_inheritable(True)
            meeting, listener = Rendezvous(*server.getsockname()), server.fileno()
        own |= {STORE: f"{meeting.address}:{meeting.port}", **_gloo_interface(meeting.own_address)}
        arguments = [
            f"--nnodes={meeting.nodes}",
            f"--nproc-per-node={ranks}",
            f"--max-restarts={spec.common.execution.max_restarts}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={meeting.endpoint}",
            f"--rdzv-id={launch_id}",
            f"--rdzv-conf=is_host=False,read_timeout=600,join_timeout={JOIN_SECONDS}",
            f"--log-dir={scratch}",
            f"--local-addr={meeting.own_address}",
            *("--no-python", sys.executable, "-P", "-m", "avlm.launch.rank", scratch),
            *([str(job.path)] if job else []),
        ]
        call_in_child(partial(_torchrun, arguments, listener), own)
        result = Path(scratch, RESULT_FILE)
        if not result.exists():
            raise RunError(f"the ranks left no result in {scratch}; check that TMPDIR has room. {ROWS_ARE_SAVED}")
        return Result.model_validate_json(result.read_bytes()).unwrap()


def _gloo_interface(own_address: str) -> dict[str, str]:
    """The one on which the nodes met. gloo would go by the host's name, which often stands for loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in addresses):
            return {"GLOO_SOCKET_IFNAME": variables.get("GLOO_SOCKET_IFNAME") or name}
    return {}


def _torchrun(arguments: list[str], listener: int | None) -> None:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    _store = None if listener is None else serve_store(socket.socket(fileno=listener), LOOPBACK)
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
