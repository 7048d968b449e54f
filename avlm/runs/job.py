"""A job: the runs that one start of the ranks answers. A single run is a list of one."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from avlm.config.environment import missing_variables
from avlm.config.spec import RunSpec
from avlm.runs.sweep import SweepInfo

BY_THE_SWEEP = "the sweep's adapters"  # as the source of a base cell's shown_like


class JobSpec(BaseModel):
    """A job's runs, and the sweep that they are the cells of, in the same order."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    runs: list[RunSpec]
    sweep: SweepInfo | None = None
    was_checked: bool = False  # before the queue. A cell that is refused after that fails alone

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        return cls(runs=[spec])

    @property
    def common(self) -> RunSpec:
        """For the settings that don't vary. A cell that turns sampling or thinking off would lack some."""
        return max(self.runs, key=lambda run: sum(map(run.sampling.is_set, run.sampling.sources)))

    @property
    def folder(self) -> Path:
        return self.common.run_dir.parent if self.sweep else self.common.run_dir

    @property
    def name(self) -> str:
        return str(self.folder.relative_to(self.common.output.base_output_dir))

    @property
    def cell_names(self) -> list[str]:
        """One for each run. A single run's is empty."""
        return [cell.name for cell in self.sweep.cells] if self.sweep else [""]

    def with_each(self, change: Callable[[RunSpec], RunSpec]) -> Self:
        return self.model_copy(update={"runs": list(map(change, self.runs))})

    def missing_variables(self) -> dict[str, str]:
        """Those that any run's engine must find when its process starts."""
        wanted = (missing_variables(run.execution.engine, run.execution.dtype) for run in self.runs)
        return {name: value for variables in wanted for name, value in variables.items()}
