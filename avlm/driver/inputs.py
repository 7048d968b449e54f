"""What the preflight hands on."""

from typing import NamedTuple

from avlm.checkpoints.watch import Watch
from avlm.config.spec import RunSpec
from avlm.console import RunWarning
from avlm.data.dataset import Dataset
from avlm.families.family import Family
from avlm.families.sources import ModelSources


class Inputs(NamedTuple):
    """A run's inputs, opened. One is None if its check was left out, or its refusal was caught."""

    spec: RunSpec  # with training's defaults
    family: Family
    dataset: Dataset | None
    sources: ModelSources | None
    watch: Watch | None  # over the files of `sources`
    warnings: list[RunWarning]  # all that were given about this run
