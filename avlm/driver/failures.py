"""The cells of a sweep that were given up. All ranks then leave them alone, and go on with the others."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from avlm.console import RunWarning, about, collect_warnings
from avlm.driver.team import Team
from avlm.engine.jobs import cause_of
from avlm.errors import NO_ROOM, RefusedError, RunError, by_cause
from avlm.runs.job import JobSpec


class Failures:
    """Why each run failed, by its number in the job. A single run has no others to spare, so its errors are raised."""

    def __init__(self, job: JobSpec, team: Team) -> None:
        self._names, self.is_sweep, self._keys = job.cell_names, job.sweep is not None, team.store.keys
        self._whose = f"rank {team.rank}: " if team.rank else ""
        self._was_checked = job.was_checked or team.place.restarts > 0
        self._said: set[str] = set()

    @contextmanager
    def guard(
        self, run: int, warnings: list[RunWarning] | None = None, only: type[Exception] = Exception
    ) -> Iterator[None]:
        """Around work for one run, whose `warnings` it adds to. An error that would strike every run is raised."""
        try:
            with about(self._names[run], self._said), collect_warnings(warnings):
                yield
        except only as error:
            if not self.is_sweep or isinstance(error, dist.DistError) or getattr(error, "errno", None) in NO_ROOM:
                raise
            if not isinstance(error, RunError | OSError):
                traceback.print_exc()
            cause = self._whose + (str(error) if isinstance(error, RunError) else cause_of(error))
            self._keys.compare_set(f"failed/{run}", "", cause.encode(errors="replace"))

    def cause(self, run: int) -> str | None:
        if not self.is_sweep or not self._keys.check([f"failed/{run}"]):
            return None
        return self._keys.get(f"failed/{run}").decode()

    def refuse_unless_checked(self) -> None:
        """A sweep is refused as a whole only when it is first looked at: later, nobody may be there to mend it."""
        causes = {name: cause for run, name in enumerate(self._names) if (cause := self.cause(run))}
        if causes and not self._was_checked:
            raise RefusedError(by_cause(causes))
