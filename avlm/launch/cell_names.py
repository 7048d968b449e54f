"""Names for a sweep's cells, which people can read and type."""

import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from avlm.checkpoints.steps import step_folder
from avlm.config.processor_kwargs import label_entries
from avlm.config.resolve import INPUT_PATHS
from avlm.runs.folder import OWN_ENTRIES
from avlm.runs.sweep import Cell

_SPEAK_FOR_THEMSELVES = ("model_path", "adapter_path", "data_path")
_MAX_NAME_BYTES = 200


def name_cells(choices: Sequence[dict[str, str]], earlier: Sequence[Cell]) -> list[Cell]:
    """`choices` are each cell's values. A cell of the `earlier` sweep keeps its name, unless its files have moved."""
    staying = [cell for cell in earlier if not _has_moved(cell)]
    known = [*choices, *(cell.values for cell in staying)]
    labels = {key: _labels(key, {choice[key] for choice in known}) for key in choices[0]}
    kept = [next((cell.name for cell in earlier if cell.values == choice), None) for choice in choices]
    taken, cells = {*OWN_ENTRIES, *kept, *(cell.name for cell in staying)}, []
    for choice, name in zip(choices, kept, strict=True):
        short = {key: labels[key][value] for key, value in choice.items()}
        if name is None:
            plain = _folder_name(short)
            names = itertools.chain([plain], (f"{plain}_{number}" for number in itertools.count(2)))
            taken.add(name := next(name for name in names if name not in taken))
        cells.append(Cell(name=name, values=choice, labels=short))
    return cells


def _has_moved(cell: Cell) -> bool:
    """A step that was only deleted leaves its training's folder behind."""
    folders = (step_folder(value).parent for key, value in cell.values.items() if key in INPUT_PATHS)
    return not all(os.path.exists(path) for path in folders if path.is_absolute())  # noqa: PTH110 (never raises)


def _labels(key: str, values: set[str]) -> dict[str, str]:
    """Of paths, the shortest ends that tell them apart."""
    if key == "processor_kwargs":
        return {value: value if value == "none" else ",".join(label_entries(json.loads(value))) for value in values}
    if key not in INPUT_PATHS:
        return {value: value for value in values}
    paths = {value: Path(value).with_suffix("") if key == "data_path" else step_folder(value) for value in values}
    if len(set(paths.values())) < len(values):
        paths = {value: Path(value) for value in values}

    def shortest_end(path: Path) -> str:
        others = [other for other in paths.values() if other != path]
        ends = (path.parts[-depth:] for depth in range(1, len(path.parts)))
        return str(Path(*next((end for end in ends if all(o.parts[-len(end) :] != end for o in others)), path.parts)))

    return {value: shortest_end(path) for value, path in paths.items()}


def _speaks_for_itself(key: str, label: str) -> bool:
    return key in _SPEAK_FOR_THEMSELVES or (key == "processor_kwargs" and label != "none")


def _folder_name(labels: dict[str, str]) -> str:
    parts = (label if _speaks_for_itself(key, label) else f"{key}={label}" for key, label in labels.items())
    name = re.sub(r"^[.-]|[^\w.,=+-]", "_", ",".join(parts).replace("/", "-"))
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
