"""The steps of a training run: their numbers, their order, and whether one is written whole. Needs no torch."""

import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from avlm.checkpoints import locate
from avlm.checkpoints.automodel import PEFT_CONFIG
from avlm.checkpoints.model_files import ModelFiles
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


def why_not_ready(steps: Iterable[Path], are_adapters: bool) -> dict[Path, str]:
    """The causes for those that can't be taken for finished checkpoints. The steps are in their order."""
    causes, files_before = {}, dict[Path, set[str]]()  # of each training's last finished step
    for path in steps:
        try:
            files = _whole_files(path, are_adapters)
            step = step_folder(locate.pin_latest(str(path), "it"))
            _require_saved(step, lacks=files_before.get(step.parent, files) - files)
            files_before[step.parent] = files
        except RefusedError as error:
            causes[path] = str(error).removeprefix("it: ")
        except OSError as error:  # training deletes old steps, and renames what it has written
            causes[path] = f"{error.filename}: {error.strerror}"
    return causes


def _whole_files(path: Path, is_adapter: bool) -> set[str]:
    """Refuses files that are cut short, and gives the names of those that are read beside the weights."""
    if is_adapter:
        folder, _ = locate.find_adapter(str(path), "it")
        weights: Iterable[Path] = folder.glob(locate.ADAPTER_WEIGHTS)
    else:
        checkpoint = locate.find_checkpoint(str(path), "it")
        folder, weights = checkpoint.folder, checkpoint.weight_files
    small = ModelFiles((folder,)).small_files()
    for file in (*weights, *small):
        if file.suffix == ".safetensors":
            read_header(file)
        elif file.name.endswith("config.json"):
            locate.read_json(file)
    return {file.name for file in small if file.stat().st_size}


def _require_saved(step: Path, lacks: set[str]) -> None:
    """Weights come first, and the files that say how to show the clips may follow minutes later."""
    if time.time() - max(path.lstat().st_mtime for path in (step, *step.rglob("*"))) > SAVING_SECONDS:
        return
    latest, own = _latest_step_in(step.parent), step_of(step)
    if latest is not None and own is not None and latest < own:
        raise RefusedError(f"it is still being written, as training calls step {latest} its latest")
    recipe = step / locate.AUTOMODEL_RECIPE
    by_automodel = any((step / "model" / mark).exists() for mark in (PEFT_CONFIG, ".hf_metadata"))
    if by_automodel and not (recipe.exists() and recipe.stat().st_size):
        raise RefusedError(f"it is still being written, as it has no {recipe.name} yet")
    if lacks and own is not None and latest is None:
        raise RefusedError(f"it seems to be still being written, as the step before it has {min(lacks)}")


def _latest_step_in(training: Path) -> int | None:
    with suppress(RefusedError):
        if (pointed_at := Path(locate.pin_latest(str(training), "it"))) != training:
            return step_of(pointed_at)
    return None
