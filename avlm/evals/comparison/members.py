"""The runs that some folders stand for, each with a name. A sweep stands for its cells, and a suite for its runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from avlm.checkpoints.steps import in_training_order, step_of
from avlm.errors import RefusedError
from avlm.runs.folder import holds_run
from avlm.runs.sweep import Cell, SweepInfo


class Member(NamedTuple):
    """A run folder that is to be compared. It may not exist yet, if it is a cell."""

    name: str
    folder: Path
    cell: Cell | None = None
    is_named: bool = True  # by the user, and not found in a folder of several


def find_members(folders: Sequence[Path]) -> list[Member]:
    members = []
    for name, folder in zip(short_names([folder.resolve() for folder in folders]), folders, strict=True):
        members += _members_of(folder, name, prefix=f"{name}/" if len(folders) > 1 else "")
    paths = [member.folder.resolve() for member in members]
    if len(set(paths)) < len(paths):
        raise RefusedError(f"{max(paths, key=paths.count)} is named twice")
    return members


def _members_of(folder: Path, name: str, prefix: str, is_named: bool = True) -> list[Member]:
    if sweep := SweepInfo.find(folder):
        return [Member(prefix + cell.name, folder / cell.name, cell, is_named=False) for cell in sweep.cells]
    runs = [] if holds_run(folder) else in_training_order(filter(holds_run, folder.glob("*/")))
    runs.sort(key=lambda run: step_of(run) is not None)  # a base before the steps
    found = (_members_of(run, prefix + run.name, f"{prefix}{run.name}/", is_named=False) for run in runs)
    return [member for members in found for member in members] or [Member(name, folder, is_named=is_named)]


def short_names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]
