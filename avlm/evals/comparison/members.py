"""The runs that some folders stand for, each with a name. A sweep stands for its cells."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from avlm.errors import RefusedError
from avlm.runs.sweep import Cell, SweepInfo


class Member(NamedTuple):
    """A run folder that is to be compared. It may not exist yet, if it is a cell."""

    name: str
    folder: Path
    cell: Cell | None = None


def find_members(folders: Sequence[Path]) -> list[Member]:
    members = []
    for name, folder in zip(short_names([folder.resolve() for folder in folders]), folders, strict=True):
        if sweep := SweepInfo.find(folder):
            prefix = f"{name}/" if len(folders) > 1 else ""
            members += [Member(prefix + cell.name, folder / cell.name, cell) for cell in sweep.cells]
        else:
            members.append(Member(name, folder))
    paths = [member.folder.resolve() for member in members]
    if len(set(paths)) < len(paths):
        raise RefusedError(f"{max(paths, key=paths.count)} is named twice")
    return members


def short_names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]
