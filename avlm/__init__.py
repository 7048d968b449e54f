"""Answers JSONL files of questions about video clips with an audio-video model.

The public Python API is `run`, `Summary` and the three errors. Everything else may change between releases.
"""

import os
from pkgutil import extend_path
from typing import TYPE_CHECKING

from avlm.errors import RefusedError, RunError, StoppedError

if TYPE_CHECKING:
    from avlm.runs.summary import Summary

# The playbooks' avlm/ has no __init__.py, so this package would hide it. Each package whose name they share does this.
__path__ = extend_path(__path__, __name__)
__version__ = "0.2.0"
__all__ = ["RefusedError", "RunError", "StoppedError", "Summary", "run"]


def __getattr__(name: str) -> object:
    """The playbooks' training imports this file on its way to avlm.training, and must need none of our dependencies."""
    if name != "Summary":
        raise AttributeError(f"module 'avlm' has no attribute {name!r}")
    from avlm.runs.summary import Summary

    return Summary


def run(config: str | os.PathLike[str] | None = None, **overrides: object) -> "Summary":
    """Does what `avlm run` does. Keyword arguments are settings, and beat the environment and the YAML file.

    `vary`, a dict of lists, makes it a sweep.

    Raises `RefusedError` if the settings, data or checkpoint can't be used, and `StoppedError` if the run ends early
    and can be resumed. Failed rows raise nothing: the summary counts them.
    """
    from avlm.config.layers import Override
    from avlm.launch.cells import resolve_job
    from avlm.launch.local import run_here

    return run_here(resolve_job(config, [Override(key, value, "argument") for key, value in overrides.items()]))
