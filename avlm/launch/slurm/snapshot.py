"""The copy of avlm that a batch job runs, so that no later change to the checkout or the installation reaches it."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from avlm.launch.slurm.enter import PACKAGE

_SOURCE_SUFFIXES = (".py", ".jinja", ".js", ".css", ".txt")


def source_files(package: Path = PACKAGE) -> Iterator[Path]:
    """Code and its templates. Users' outputs, logs and launch files lie under avlm/inference too, and are neither."""
    for path in sorted(package.iterdir()):
        if path.name.startswith("."):
            continue
        if path.name.isidentifier() and _is_package(path):
            yield from source_files(path)
        elif path.suffix in _SOURCE_SUFFIXES and path.is_file():
            yield path


def _is_package(path: Path) -> bool:
    try:
        return (path / "__init__.py").is_file()
    except PermissionError:  # another user's logs
        return False


def take_snapshot(folder: Path) -> None:
    """Makes `folder` one from which Python can import avlm."""
    for file in source_files():
        copy = folder / "avlm" / file.relative_to(PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
