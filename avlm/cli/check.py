from enum import StrEnum
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer

from avlm.cli.options import takes_job
from avlm.config.environment import missing_variables
from avlm.console import printable
from avlm.errors import ExitStatus, RefusedError, count
from avlm.runs.job import JobSpec

if TYPE_CHECKING:
    from avlm.checks.agreement import Agreement
    from avlm.checks.survey import Survey


class Reference(StrEnum):
    """An engine that the fast one can be compared with."""

    PLAIN = "plain"
    MEGATRON = "megatron"


@takes_job
def check(
    job: JobSpec,
    decode: Annotated[
        bool, typer.Option("--decode", help="Decode each clip as a run would. Slow, but finds damage inside frames.")
    ] = False,
    against: Annotated[
        Reference | None,
        typer.Option(help="Instead, load the model and compare the fast engine with this one on a few rows."),
    ] = None,
) -> None:
    """Find what would fail in a run or sweep with these settings. Needs no GPU, and loads no weights."""
    from avlm.driver import display
    from avlm.inference.common.models import find_family

    if against and decode:
        raise RefusedError("--decode has no effect with --against; give one of them")
    if against and job.sweep:
        raise RefusedError("--against compares engines on one run; give each varied key one value, as a flag")
    spec = job.common
    display.show_settings(job)
    if against:
        from avlm.checks.trial import compare_engines
        from avlm.launch.child import call_with

        compare = partial(compare_engines, spec, find_family(spec), against.value)
        passed = _show_agreement(
            call_with(missing_variables(against.value, spec.execution.dtype), compare), against.value
        )
    else:
        from avlm.checks.survey import survey_job
        from avlm.launch.local import ranks_here

        surveys = survey_job(job, find_family, ranks_here(spec), decode)
        passed = _show_surveys(job, surveys, decode)
    if not passed:
        raise typer.Exit(ExitStatus.REFUSED)


def _show_surveys(job: JobSpec, surveys: list["Survey"], decoded: bool) -> bool:
    """Cells of which the same is to be said share one report."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, survey in zip(job.cell_names, surveys, strict=True):
        alike.setdefault(_report(survey, decoded), []).append(name)
    for lines, names in alike.items():
        _print("", *([f"== {'  '.join(names)}"] if job.sweep else []), *lines)
    troubled = sum(bool(survey.refusals or survey.findings.failing_rows) for survey in surveys)
    if job.sweep:
        _print("", f"{count(len(surveys), 'cell')}, {troubled or 'none'} with a refusal or rows that would fail")
    return not troubled


def _report(report: "Survey", decoded: bool) -> tuple[str, ...]:
    problems = [*(f"The run would be refused: {refusal}" for refusal in report.refusals), *report.findings.lines()]
    failing = report.findings.failing_rows
    if report.refusals:
        verdict = "the run would be refused"
    elif failing:
        verdict = f"{count(failing, 'row')} would fail"
    else:
        verdict = "no row would fail" + ("" if decoded else ", unless a frame is damaged, which --decode finds")
    return (*problems, *([""] if problems else []), *_table(report.figures | {"verdict": verdict}))


def _show_agreement(agreement: "Agreement", reference: str) -> bool:
    _print("", "line     steps  distance    1 to 4     first  answer")
    for row in agreement.rows:
        answer = f"same: {row.fast_text!r}"
        if not row.same_tokens:
            answer = f"fast: {row.fast_text!r}, {reference}: {row.reference_text!r}"
        distances = f"{median(row.distances):8.2g}  {median(row.first_steps):8.2g}  {row.distances[0]:8.2g}"
        _print(f"{row.line:<8} {len(row.distances):>5}  {distances}  {answer}")
    same = sum(row.same_tokens for row in agreement.rows)
    if not agreement.is_conclusive:
        cause = "rounding alone moves this model's logits too far"
        if agreement.noise is None:
            cause = "no row has a clip, which it takes to measure rounding"
        verdict = f"inconclusive: {cause}" + ("; try --set dtype=float32" if agreement.dtype.itemsize < 4 else "")
    elif not agreement.is_within_limits:
        verdict = f"the engines disagree; use engine: {reference}, and report this"
    elif same < len(agreement.rows):
        verdict = "the engines agree in their logits, though not in every answer"
    else:
        verdict = "the engines agree"
    figures = {
        "clips": f"{len(agreement.clips)}, {agreement.clips_with_sound} with sound",
        "same answers": f"{same} of {len(agreement.rows)}",
        "worst clip's distance": f"{agreement.worst_median:.2g}, where {agreement.limit:.2g} is allowed",
        "worst row's distance": f"{agreement.worst_row:.2g}, where {agreement.row_limit:.2g} is allowed",
    }
    if agreement.noise is not None:
        figures["rounding alone"] = f"{agreement.noise:.2g}"
    _print("", *_table(figures | {"verdict": verdict}))
    return agreement.is_conclusive and agreement.is_within_limits


def _table(figures: dict[str, str]) -> list[str]:
    return [f"{label:<24} {value}" for label, value in figures.items()]


def _print(*lines: str) -> None:
    for line in lines:
        typer.echo(printable(line))
