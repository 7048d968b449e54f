"""The steps of a training run. Needs no torch."""

import re
from pathlib import Path

_STEP = re.compile(r"(?<![a-z])(?:step|iter(?:ation)?|checkpoint|ckpt|epoch)[-_=]?(\d{1,12})(?!\d)", re.IGNORECASE)
_INSIDE_A_STEP = ("model", "consolidated")


def step_folder(path: str | Path) -> Path:
    """The folder that training named, if the path leads into it."""
    folder = Path(path)
    while folder.name in _INSIDE_A_STEP:
        folder = folder.parent
    return folder


def step_of(path: str | Path) -> int | None:
    """The training step in a checkpoint's name, such as epoch_0_step_99, iter_0000100 or checkpoint-100."""
    numbers = _STEP.findall(step_folder(path).name)
    return int(numbers[-1]) if numbers else None
