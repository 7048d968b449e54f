"""The preflight of each run of a job, and what must hold between a sweep's cells."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

from avlm.checks.choices import explain_no_choices
from avlm.checks.preflight import Check, Preflight
from avlm.config.spec import RunSpec
from avlm.console import about
from avlm.driver import display
from avlm.driver.inputs import Inputs
from avlm.errors import RefusedError, by_cause
from avlm.families.family import Family
from avlm.families.sources import how_shown
from avlm.families.trained_frames import FRAME_KEYS
from avlm.runs.job import BY_THE_SWEEP, JobSpec

Guard = Callable[[int], AbstractContextManager[None]]  # around work for the run of that number; it may catch a refusal


class Refusals:
    """Those of all a sweep's cells, so that one doesn't hide the next. A single run's is raised at once."""

    def __init__(self, job: JobSpec) -> None:
        self.causes: dict[str, str] = {}
        self._job = job
        self._said: set[str] = set()

    @contextmanager
    def guard(self, number: int) -> Iterator[None]:
        name = self._job.cell_names[number]
        try:
            with about(name, self._said):
                yield
        except RefusedError as error:
            if not self._job.sweep:
                raise
            self.causes[name] = str(error)

    def refuse_if_any(self) -> None:
        if self.causes:
            raise RefusedError(by_cause(self.causes))


def open_job(
    job: JobSpec,
    guard: Guard,
    find_family: Callable[[RunSpec], Family],
    resources: ExitStack,
    leave_out: Container[Check] = (),
) -> dict[int, Inputs]:
    """The inputs of each run that passed, by its number."""
    preflight, opened = Preflight(resources, leave_out, job.sweep), {}
    for number, spec in enumerate(job.runs):
        with guard(number):
            opened[number] = preflight.of(spec, find_family(spec))
    has_no_choices = preflight.finds_no_choices(opened.values(), job.runs)
    for number in list(opened):
        with guard(number):
            inputs = opened.pop(number)
            if has_no_choices and inputs.spec.sampling.choice_probs:
                raise RefusedError(explain_no_choices(inputs.spec))
            require_shown_alike(job, number, {**opened, number: inputs})
            opened[number] = inputs
    if job.sweep:
        display.show_cells(job, opened)
    return opened


def require_shown_alike(job: JobSpec, base: int, opened: Mapping[int, Inputs]) -> None:
    """A base cell is shown what the adapters are shown, which they must therefore agree on."""
    if not job.sweep or job.runs[base].source("shown_like") != BY_THE_SWEEP:
        return
    cells, first_with = job.sweep.cells, dict[tuple[str, object], str]()
    for number, inputs in opened.items():
        is_beside_it = cells[number].values | {"adapter_path": "none"} == cells[base].values
        if is_beside_it and inputs.sources and inputs.sources.adapter:
            frames = ", ".join(f"{key} {inputs.spec.value(key)}" for key in FRAME_KEYS)
            first_with.setdefault((frames, how_shown(inputs.sources)), cells[number].name)
    if len(first_with) > 1:
        ((frames, _), name), ((other_frames, _), other), *_ = first_with.items()
        difference = f"{frames}, against {other_frames}" if frames != other_frames else "their processor settings"
        raise RefusedError(
            f"the base is to be shown what the adapters are shown, but {name} and {other} differ in that "
            f"({difference}). Set shown_like to the adapter that it should follow"
        )
