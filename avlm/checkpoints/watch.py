"""Tells whether a model's files were replaced while they were read, even if they were then put back."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from avlm.checkpoints.model_files import ModelFiles
from avlm.errors import RefusedError, list_names


class _Stamp(NamedTuple):
    """The state of a file, link or folder. Nobody can set a change time back, and a rename sets it too."""

    inode: int
    change_time: int
    entries: object = None  # what else moves a folder's change time: its entries, or when they last changed

    def is_replaced_by(self, later: "_Stamp") -> bool:
        return self.inode != later.inode or (self.change_time != later.change_time and self.entries == later.entries)


class Watch:
    """A watch over a model's files. Begun before the fingerprint, it can vouch that the load read the same ones."""

    def __init__(self, models: Sequence[ModelFiles]) -> None:
        self._models = models
        self._before = self._stamps()

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._require_unchanged()  # a file that changes under a loader makes it fail in any number of ways
            raise
        self._require_unchanged()

    def renew(self, require_same_content: Callable[[], None]) -> None:
        """Accepts the files as they are now. If any was touched, only once that call has passed."""
        if self._changed(now := self._stamps()):
            require_same_content()
            self._before = now

    def _require_unchanged(self) -> None:
        if changed := self._changed(self._stamps()):
            raise RefusedError(
                f"{list_names(sorted(map(str, changed)), 3)} changed while the model was loading, so it may not be the "
                "model that this run records. Run again once nothing writes there."
            )

    def _changed(self, after: dict[Path, _Stamp]) -> set[Path]:
        before = self._before
        replaced = {path for path in before.keys() & after.keys() if before[path].is_replaced_by(after[path])}
        return replaced | (before.keys() ^ after.keys())

    def _stamps(self) -> dict[Path, _Stamp]:
        files = {file for model in self._models for file in model.small_files() | model.weight_files()}
        # A plug-in may write passing files of its own beside the weights.
        folders = {folder.resolve() for model in self._models if model.reader != "plug-in" for folder in model.folders}
        stamps = {}
        for path in {step for file in files for step in _way_to(file)}:
            with suppress(OSError):  # then it counts as gone
                stamps[path] = _stamp(path, is_models=path in folders)
        return stamps


def _way_to(file: Path) -> set[Path]:
    """The file, and each folder and link that opening it passes."""
    steps, left = set(), [file.absolute()]
    while left:
        path = left.pop()
        for part in (path, *path.parents):
            step = Path(os.path.realpath(part.parent), part.name)
            if step not in steps and step.is_symlink():
                left.append(step.parent / step.readlink())
            steps.add(step)
    return steps


def _stamp(path: Path, is_models: bool) -> _Stamp:
    if path.is_symlink():
        status = path.lstat()
    elif path.is_dir():
        # A model's folder whose entries changed and are the same again held another file for a while.
        status = path.stat()
        entries = {(entry.name, entry.inode()) for entry in os.scandir(path)} if is_models else status.st_mtime_ns
        return _Stamp(status.st_ino, status.st_ctime_ns, entries)
    else:
        with path.open("rb") as file:  # NFS answers a bare stat from its cache, and asks the server at an open
            status = os.fstat(file.fileno())
    return _Stamp(status.st_ino, status.st_ctime_ns)
