"""What torchrun and avlm's own launchers tell a rank through its environment."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from avlm.config.environment import variables

LAUNCH_ID = "AVLM_LAUNCH_ID"
STOP_FILE = "AVLM_STOP_FILE"
_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class RankEnvironment:
    """A rank's place among the others. The defaults are those of a lone process."""

    under_torchrun: bool = False
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    restarts: int = 0
    launch_id: str | None = None  # attempts with the same id resume each other unasked
    stop_file: Path | None = None  # the run stops when this appears

    @classmethod
    def read(cls) -> Self:
        # Some cluster images export RANK and WORLD_SIZE to every process, but only torchrun sets all of these.
        if not variables.keys() >= {*_NUMBERS, "MASTER_PORT"}:
            return cls()
        rank, ranks, local_rank, local_ranks = (int(variables[name]) for name in _NUMBERS)
        restarts = int(variables.get("TORCHELASTIC_RESTART_COUNT", 0))
        stop_file = Path(variables[STOP_FILE]) if STOP_FILE in variables else None
        return cls(True, rank, ranks, local_rank, local_ranks, restarts, variables.get(LAUNCH_ID), stop_file)
