"""Writes report.html."""

import base64
import gzip
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2

from avlm.console import say, warn
from avlm.evals import figures, paired
from avlm.evals.comparison import answers, measures
from avlm.evals.comparison.gather import Comparison, gather
from avlm.evals.judge.results import BANDS
from avlm.evals.outputs import write_file, write_text
from avlm.evals.report import DEFAULT_MAX_CLIPS, confidence, facts, panels
from avlm.evals.report.differences import Differences, find_differences
from avlm.evals.report.players import find_players
from avlm.evals.report.rows import AnswerTable
from avlm.evals.report.strips import make_strips
from avlm.runs.info import now

REPORT = "report.html"
_HERE = Path(__file__).parent
_SCRIPTS = ("data.js", "players.js", "cards.js", "filters.js", "browser.js")


def write_report(
    folders: Sequence[Path], strict: bool = False, video_root: Path | None = None, max_clips: int = DEFAULT_MAX_CLIPS
) -> Path:
    comparison = gather(folders, strict)
    differences = [] if comparison.has_sweep else list(find_differences(comparison.runs))
    for caveat in _caveats(comparison, differences):
        warn(caveat)
    return write_page(comparison, folders[0], video_root, max_clips, differences)


def write_page(
    comparison: Comparison,
    folder: Path,
    video_root: Path | None,
    max_clips: int,
    differences: Sequence[Differences] = (),
) -> Path:
    runs, table = comparison.runs, AnswerTable(comparison)
    strips, failures = make_strips(comparison, table.interest(), video_root, max_clips), facts.failures(runs)
    media = {"strips": strips.strips, "stripsOfRows": strips.of_rows} | find_players(comparison, folder, video_root)
    page = _render(
        comparison=comparison,
        runs=runs,
        title=_title(comparison),
        caveats=_caveats(comparison, differences),
        differences=[difference for difference in differences if difference.overall],
        panels=list(panels.make_panels(comparison)),
        further_scores=list(confidence.make_sections(comparison)),
        failures=failures.lines,
        phases=facts.phases(runs),
        settings=facts.settings(comparison),
        frames_note=strips.note,
        has_frames=any("frames" in strip for strip in strips.strips),
        text_limit=table.text_limit,
        sample_limit=table.sample_limit,
        data=_pack(table.as_json(failures.line_of) | media),
    )
    say(strips.note)
    if folder == runs[0].folder:  # then the page must be of the predictions beside it
        return write_text(runs[0].source, folder / REPORT, page)
    return write_file(folder / REPORT, page)


def _caveats(comparison: Comparison, differences: Sequence[Differences]) -> list[str]:
    return [*comparison.caveats(), *(caveat for difference in differences for caveat in difference.caveats)]


def _title(comparison: Comparison) -> str:
    names = [run.name for run in comparison.runs]
    if comparison.has_sweep:
        names = [folder.resolve().name for folder in comparison.folders]
    return " vs ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} others"


def _pack(data: dict[str, Any]) -> str:
    """Questions repeat, so this shrinks a lot. And no text can end the element that holds it."""
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=5)).decode()


def _rows_link(filters: dict[str, str] | None = None, **more: str) -> str:
    """The address of some rows. filters.js has the names."""
    return "#rows?" + urlencode((filters or {}) | more, errors="replace")


def _render(**content: Any) -> str:
    script = "\n".join((_HERE / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {
        "figures": figures, "finding": paired.finding, "rows_link": _rows_link, "BANDS": BANDS,
        "ACCURACY": measures.ACCURACY, "JUDGE": measures.JUDGE, "PASS_MARK": answers.PASS_MARK,
        "MAX_TEXT": answers.MAX_TEXT, "COLOURS": panels.COLOURS, "NO_LETTER": panels.NO_LETTER,
        "MAX_SAMPLE_TEXT": answers.MAX_SAMPLE_TEXT, "CONFIDENT": answers.CONFIDENT,
    }  # fmt: skip
    templates.filters["count"] = "{:,}".format
    return templates.get_template("page.html.jinja").render(
        **content,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=(_HERE / "page.css").read_text(encoding="utf-8"),
        made=f"{now():%Y-%m-%d %H:%M} UTC",
    )
