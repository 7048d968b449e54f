"""The steps of a training run: their numbers, their order, and whether one is written whole. Needs no torch."""

import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from avlm.checkpoints import locate
from avlm.checkpoints.automodel import PEFT_CONFIG
from avlm.checkpoints.safetensors_header import read_header
from avlm.errors import RefusedError

SAVING_SECONDS = 10 * 60  # a step in which nothing has changed for this long is not being written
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


def in_training_order(paths: Iterable[Path]) -> list[Path]:
    """By folder, then by step. Other numbers in names count by their value, too."""

    def naturally(text: str) -> list[tuple[str, int]]:
        return [(words, int(digits or -1)) for words, digits in re.findall(r"(\D*)(\d{0,18})", text)]

    def place(path: Path) -> tuple[object, ...]:
        step = step_of(path)
        return naturally(str(step_folder(path).parent)), math.inf if step is None else step, naturally(str(path))

    return sorted(paths, key=place)


def why_not_ready(path: Path, is_adapter: bool) -> str | None:
    """Why a folder can't be taken for a finished checkpoint, if it can't."""
    try:
        if is_adapter:
            folder, _ = locate.find_adapter(str(path), "it")
            weights: Iterable[Path] = folder.glob(locate.ADAPTER_WEIGHTS)
        else:
            weights = locate.find_checkpoint(str(path), "it").weight_files
        for file in weights:
            if file.suffix == ".safetensors":
                read_header(file)
        return _why_still_saving(step_folder(locate.pin_latest(str(path), "it")))
    except RefusedError as error:
        return str(error).removeprefix("it: ")
    except OSError as error:  # training deletes old steps, and renames what it has written
        return f"{error.filename}: {error.strerror}"


def _why_still_saving(step: Path) -> str | None:
    """Weights come first, and the recipe that says how to show the clips may follow minutes later."""
    if time.time() - max(path.lstat().st_mtime for path in (step, *step.rglob("*"))) > SAVING_SECONDS:
        return None
    with suppress(RefusedError):
        pointed_at = Path(locate.pin_latest(str(step.parent), "it"))
        latest, own = step_of(pointed_at), step_of(step)
        if pointed_at != step.parent and latest is not None and own is not None and latest < own:
            return f"it is still being written, as training calls step {latest} its latest"
    by_automodel = any((step / "model" / mark).exists() for mark in (PEFT_CONFIG, ".hf_metadata"))
    if by_automodel and not (step / locate.AUTOMODEL_RECIPE).exists():
        return f"it is still being written, as it has no {locate.AUTOMODEL_RECIPE} yet"
    return None
