import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from avlm.cli.run import run_to_the_end
from avlm.console import printable
from avlm.runs.summary import Summary


def demo(folder: Annotated[Path, typer.Option(help="Where the clips, config and run go.")] = Path("avlm-demo")) -> None:
    """Ask a small real model about a few drawn clips, with and without showing them, and compare. Downloads 1 GB."""
    from avlm.demo import write_example
    from avlm.evals.compare import compare_folders

    summary = run_to_the_end(write_example(folder.absolute()))
    _print_answers(summary)
    report = compare_folders([summary.predictions])
    typer.echo(f"To change a setting and run again: avlm run --config {folder / 'config.yaml'}")
    typer.echo(f"The report, to open in a browser: {report}")
    raise typer.Exit(summary.exit_status)


def _print_answers(sweep: Summary) -> None:
    table = Table("id", "truth", *sweep.cells)
    cells = (map(json.loads, cell.predictions.read_bytes().splitlines()) for cell in sweep.cells.values())
    for records in zip(*cells, strict=True):
        answers = (printable(record["error"] or record["prediction"]) for record in records)
        table.add_row(records[0]["id"], records[0]["ground_truth"], *answers)
    Console(markup=False, highlight=False).print(table)
