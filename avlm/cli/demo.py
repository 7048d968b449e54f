import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from avlm.cli.run import run_to_the_end
from avlm.console import printable
from avlm.errors import ExitStatus
from avlm.runs.job import JobSpec


def demo(folder: Annotated[Path, typer.Option(help="Where the clips, config and run go.")] = Path("avlm-demo")) -> None:
    """Run a small real model on a few drawn clips, on a CPU or GPU, and score it. The first run downloads 1 GB."""
    from avlm.demo import write_example
    from avlm.evals.choices.score import score_folder
    from avlm.evals.report.page import write_report

    summary = run_to_the_end(JobSpec.of(write_example(folder.absolute())))
    table = Table("clip", "question", "truth", "answer")
    for line in summary.predictions.read_bytes().splitlines():
        record = json.loads(line)
        question = record["conversations"][-1]["content"].removeprefix("<video>").split("\n")[0]
        answer = printable(record["error"] or record["prediction"])
        table.add_row(Path(record["video-sound"]).stem, question, record["ground_truth"], answer)
    Console(markup=False, highlight=False).print(table)
    score_folder(summary.predictions.parent)
    report = write_report([summary.predictions.parent])
    typer.echo(f"To change a setting and run again: avlm run --config {folder / 'config.yaml'}")
    typer.echo(f"The report, to open in a browser: {report}")
    if summary.failed:
        raise typer.Exit(ExitStatus.FAILED_ROWS)
