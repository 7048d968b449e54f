"""Writes report.html."""

import base64
import gzip
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from avlm.console import say, warn
from avlm.evals import figures
from avlm.evals.judge import results as judge_results
from avlm.evals.outputs import write_text
from avlm.evals.report import DEFAULT_MAX_CLIPS, charts, facts
from avlm.evals.report.rows import PASS_MARK, gather_cases
from avlm.evals.report.runs import Run, read_runs
from avlm.evals.report.strips import make_strips
from avlm.runs.info import now
from avlm.runs.records import OPEN_ENDED

REPORT = "report.html"
_HERE = Path(__file__).parent


def write_report(
    folders: Sequence[Path], strict: bool = False, video_root: Path | None = None, max_clips: int = DEFAULT_MAX_CLIPS
) -> Path:
    runs = read_runs(folders, strict)
    differences = charts.differences(runs)
    caveats = _caveats(runs, differences)
    cases = gather_cases(runs)
    strips = make_strips(cases, runs, video_root, max_clips)

    rows = [case.as_json() | {"strips": shown} for case, shown in zip(cases, strips.of_cases, strict=True)]
    verdicts = [judge_results.summarise(run.verdicts.judged) for run in runs]
    page = _render(
        runs=runs,
        strict=strict,
        caveats=caveats,
        differences=[difference for difference in differences if difference.overall.rows],
        accuracy_charts=charts.accuracy_charts(runs),
        verdicts=verdicts,
        open_ended=[len(run.predictions.of_kind(OPEN_ENDED)) for run in runs],
        judge_chart=charts.judge_chart(verdicts),
        failures=facts.failures(runs),
        phases=facts.phases(runs),
        settings=facts.settings(runs),
        frames_note=strips.note,
        data=_pack({"runs": [run.name for run in runs], "rows": rows, "strips": strips.strips}),
    )
    path = write_text(runs[0].predictions, folders[0] / REPORT, page)
    for caveat in caveats:
        warn(caveat)
    say(strips.note)
    return path


def _caveats(runs: list[Run], differences: list[charts.Difference]) -> list[str]:
    caveats = [f"{run.name}: {caveat}" for run in runs for caveat in run.caveats]
    caveats += [f"{difference.subject}: {difference.caveat}" for difference in differences if difference.caveat]
    if len({run.verdicts.judge for run in runs} - {None}) > 1:
        caveats.append("the runs had different judges or prompts, so their open-ended scores can't be compared")
    return caveats


def _pack(data: dict[str, Any]) -> str:
    """Questions repeat, so this shrinks a lot. And no text can end the element that holds it."""
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=5)).decode()


def _render(**content: Any) -> str:
    script, style = ((_HERE / name).read_text(encoding="utf-8") for name in ("browser.js", "page.css"))
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"figures": figures, "BANDS": judge_results.BANDS, "PASS_MARK": PASS_MARK}
    templates.filters["count"] = "{:,}".format
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return templates.get_template("page.html.jinja").render(
        **content, script=script, script_hash=script_hash, style=style, made=f"{now():%Y-%m-%d %H:%M} UTC"
    )
