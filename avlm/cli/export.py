"""avlm export"""

import functools
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from avlm.cli.options import takes_settings
from avlm.config.settings import Settings
from avlm.console import say, warn
from avlm.errors import RunError


@takes_settings
def _export(
    settings: Settings,
    output: Annotated[Path, typer.Option(help="A new or empty folder.", metavar="DIR", show_default=False)],
) -> None:
    """Write a checkpoint and its adapter as one HF folder, in `dtype` if that is set and otherwise as stored."""
    for key in ("model_path", "adapter_path"):
        say(f"{key}: {getattr(settings, key) or 'none'}  [{settings.source(key)}]")
    if settings.source("data_path") == "--data-path" and str(settings.data_path) != os.devnull:
        warn(f"{settings.cite('data_path')} has no effect: an export reads no data")
    try:
        from avlm.inference.common.models.export import export_model

        details = export_model(settings, output)
    except KeyboardInterrupt:
        raise RunError("interrupted, and nothing was written") from None
    for label, value in (details | {"written to": output}).items():
        say(f"{label}: {value}")


@functools.wraps(_export)
def export(data_path: str | None, **flags: Any) -> None:
    _export(data_path=data_path or os.devnull, **flags)  # a run's settings need data, and an export has none
