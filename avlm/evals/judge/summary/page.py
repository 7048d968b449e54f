"""The summary's page. Every text on it is escaped, and its policy allows no script and no request."""

from pathlib import Path

import jinja2

from avlm.evals import figures
from avlm.evals.judge.results import BANDS
from avlm.evals.judge.summary.findings import Finding
from avlm.evals.judge.verdict import Judged
from avlm.evals.judge.verdict_file import VerdictFile


def render_page(
    verdicts: VerdictFile, rows: dict[str, Judged], findings: list[Finding] | None, notes: list[str], author: str
) -> str:
    """`findings` is None if the judge wasn't asked."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["count"] = "{:,}".format
    return templates.get_template("page.html.jinja").render(
        name=verdicts.folder.resolve().name,
        results=verdicts.results,
        digest=verdicts.digest,
        notes=[*verdicts.results["warnings"], *notes],
        findings=findings,
        cited={name: rows[name] for finding in findings or [] for name in finding.rows},
        author=author,
        figures=figures,
        BANDS=BANDS,
    )
