from enum import StrEnum
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer

from avlm.cli.options import takes_spec
from avlm.config.spec import RunSpec
from avlm.console import printable
from avlm.errors import ExitStatus, RefusedError, count

if TYPE_CHECKING:
    from avlm.checks.agreement import Agreement
    from avlm.checks.survey import Survey


class Reference(StrEnum):
    """An engine that the fast one can be compared with."""

    PLAIN = "plain"
    MEGATRON = "megatron"


@takes_spec
def check(
    spec: RunSpec,
    decode: Annotated[
        bool, typer.Option("--decode", help="Decode each clip as a run would. Slow, but finds damage inside frames.")
    ] = False,
    against: Annotated[
        Reference | None,
        typer.Option(help="Instead, load the model and compare the fast engine with this one on a few rows."),
    ] = None,
) -> None:
    """Find what would fail in a run with these settings. Needs no GPU, and loads no weights."""
    from avlm.driver import display
    from avlm.inference.common.models import find_family

    if against and decode:
        raise RefusedError("--decode has no effect with --against; give one of them")
    display.show_settings(spec)
    if against:
        from avlm.checks.trial import compare_engines
        from avlm.launch.child import call_with_engine

        compare = partial(compare_engines, spec, find_family(spec), against.value)
        passed = _show_agreement(call_with_engine(against.value, spec.execution.dtype, compare), against.value)
    else:
        from avlm.checks.survey import survey
        from avlm.launch.local import ranks_here

        passed = _show_report(survey(spec, find_family(spec), ranks_here(spec), decode), decode)
    if not passed:
        raise typer.Exit(ExitStatus.REFUSED)


def _show_report(report: "Survey", decoded: bool) -> bool:
    _print("", *(f"The run would be refused: {refusal}" for refusal in report.refusals), *report.findings.lines())
    failing = report.findings.failing_rows
    if report.refusals:
        verdict = "the run would be refused"
    elif failing:
        verdict = f"{count(failing, 'row')} would fail"
    else:
        verdict = "no row would fail" + ("" if decoded else ", unless a frame is damaged, which --decode finds")
    if report.refusals or failing:
        _print("")
    _print_table(report.figures | {"verdict": verdict})
    return not report.refusals and not failing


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
    _print("")
    _print_table(figures | {"verdict": verdict})
    return agreement.is_conclusive and agreement.is_within_limits


def _print_table(figures: dict[str, str]) -> None:
    _print(*(f"{label:<24} {value}" for label, value in figures.items()))


def _print(*lines: str) -> None:
    for line in lines:
        typer.echo(printable(line))
