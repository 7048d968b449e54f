"""What every rank proves before any reads weights. Each of these would otherwise fail, or hang, after the load."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from avlm.config.spec import RunSpec
from avlm.driver.inputs import Inputs
from avlm.driver.placement import naming_the_node
from avlm.driver.team import Team
from avlm.engine.kernels.toolchain import require_triton
from avlm.errors import RefusedError, describe
from avlm.families.family import Family
from avlm.families.generation_options import needs_generate
from avlm.families.loaded import Placement
from avlm.families.sources import ModelSources
from avlm.runs.files import publish_text
from avlm.runs.heartbeat import STATUS, comes_within
from avlm.runs.nfs import has_appeared

# A sound node needs seconds. These are generous, as a refusal is final, even hours into a requeued run.
APPEAR_SECONDS = 90
CONNECT_SECONDS = {"gloo": 120, "NCCL": 300}  # NCCL first explores the hardware


def require_fit_nodes(runs: Iterable[Inputs], folder: Path, placement: Placement, team: Team) -> None:
    """Returns only once all ranks have passed."""
    with naming_the_node():
        if placement.device.type == "cuda" and any(uses_triton(run.spec, run.family, run.sources) for run in runs):
            require_triton(placement.device)
        if team.size > team.place.local_ranks:  # on one node, taking the folder's lock proves as much
            _require_shared(folder, team)
        if placement.replica.size > 1:
            _require_exchanges(placement, team)
    team.gather("fit", team.size)


def uses_triton(spec: RunSpec, family: Family, sources: ModelSources | None) -> bool:
    """On a GPU. The engines that do, the packed one and Megatron, are those that can be split."""
    is_plain = spec.execution.engine == "plain" or (sources is not None and needs_generate(sources))
    return "split" in family.abilities and not is_plain


def _require_shared(folder: Path, team: Team) -> None:
    """Every rank leaves a mark, and looks for rank 0's. The names are new, so no node has them cached as missing."""
    own, first = (folder / STATUS / f"mark_{team.store.attempt}_{rank}" for rank in (team.rank, 0))
    mend = "set base_output_dir to a folder that all nodes share and may write to, and that any container mounts"
    try:
        try:
            own.parent.mkdir(parents=True, exist_ok=True)
            publish_text(own, "Ranks look for this file, to learn whether they share the folder.\n")
        except OSError as error:
            raise RefusedError(f"can't write to {folder}: {error.strerror}; {mend}") from None
        team.gather("marked", team.size)
        if not comes_within(APPEAR_SECONDS, partial(has_appeared, first)):
            raise RefusedError(f"{folder} is not the folder that rank 0 has under that name; {mend}")
        team.gather("seen", team.size)
    finally:
        with suppress(OSError):
            own.unlink()


def _require_exchanges(placement: Placement, team: Team) -> None:
    replica = placement.replica
    first = team.rank - replica.rank
    store = team.store.connect_again(name := f"rehearsal {first}")
    team.gather(name, replica.size)  # so that a slow rank doesn't count against the time limit
    for library, step in replica.rehearsal(store, placement.device):
        try:
            _call_within(CONNECT_SECONDS[library], step)
        except Exception as error:
            _wait_for_signs_of_life(team, range(first, first + replica.size))
            mend = _mend_for(library, spans_nodes=replica.size > team.place.local_ranks)
            raise RefusedError(
                f"{library} can't reach the other ranks of the replica ({describe(error)}). {mend}"
            ) from None


def _wait_for_signs_of_life(team: Team, ranks: range) -> None:
    """A rank's death breaks an exchange too. That is a crash, so this waits until torchrun restarts all."""
    beats = {rank: team.store.heartbeat_of(rank) for rank in ranks}
    team.wait_until(lambda: all(team.store.heartbeat_of(rank) != beat for rank, beat in beats.items()))


def _mend_for(library: str, spans_nodes: bool) -> str:
    more = "; NCCL_DEBUG=INFO logs more" if library == "NCCL" else ""
    if library == "NCCL" and not spans_nodes:
        return f"Check that /dev/shm and the GPUs have room, or try NCCL_P2P_DISABLE=1{more}"
    return (
        f"Set {library.upper()}_SOCKET_IFNAME to the network interface that joins them, and have any firewall "
        f"allow all TCP ports between a job's nodes{more}"
    )


def _call_within(seconds: float, step: Callable[[], None]) -> None:
    """In a thread that is left behind if it hangs, since nothing interrupts an exchange."""
    outcome: Future[None] = Future()

    def call() -> None:
        try:
            step()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=call, name="rehearsal", daemon=True).start()
    if not comes_within(seconds, outcome.done):
        raise TimeoutError(f"no answer in {seconds} s")
    outcome.result()
