"""The settings that a training run saved beside its checkpoint. Needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from avlm.checkpoints.locate import AUTOMODEL_RECIPE, Checkpoint, read_json
from avlm.checkpoints.megatron.index import RUN_CONFIG, Iteration
from avlm.config.spec import KEYS
from avlm.config.yaml_file import read_yaml_mapping

EXPORTED_KEY = "trained_with"  # of an export's config.json, which has no recipe beside it
_NOT_TRAINING = ("val", "eval", "test")


@dataclass(frozen=True)
class Recipe:
    """A recipe's file and content."""

    path: Path
    values: dict[str, Any]

    def section(self, name: str) -> dict[str, Any]:
        section = self.values.get(name)
        return section if isinstance(section, dict) else {}

    def find(self, *names: str) -> list[Any]:
        """The outermost values under these names. Recipes nest them in different places, and may mix datasets."""
        for level in self._levels():
            if found := [section[name] for section in level for name in names if section.get(name) is not None]:
                return found
        return []

    def targets(self) -> list[str]:
        """The classes and functions that training used."""
        return [str(section["_target_"]) for level in self._levels() for section in level if "_target_" in section]

    def _levels(self) -> Iterator[list[dict[str, Any]]]:
        level, seen = [self.values], set[int]()
        while level:
            yield level
            seen.update(map(id, level))  # a YAML alias may lead back
            level = [inner for section in level for inner in _training_sections(section) if id(inner) not in seen]


def _training_sections(section: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for key, value in section.items():
        if not str(key).startswith(_NOT_TRAINING):
            yield from (part for part in (value if isinstance(value, list) else [value]) if isinstance(part, dict))


def checkpoint_recipe(checkpoint: Checkpoint) -> Recipe | None:
    """A base may lie in a folder called model too, beside the recipe that is to train it, so it has no step."""
    return _recipe(checkpoint.folder, checkpoint.megatron, in_a_step=checkpoint.is_sft)


def adapter_recipe(folder: Path, iteration: Iteration | None = None) -> Recipe | None:
    return _recipe(folder, iteration, in_a_step=True)


def _recipe(folder: Path, iteration: Iteration | None, in_a_step: bool) -> Recipe | None:
    if iteration:
        return Recipe(iteration.run_config_path, iteration.run_config)
    # AutoModel's lies in the step's folder, above model/ and model/consolidated/.
    steps = [inner.parent for inner in (folder, folder.parent) if in_a_step and inner.name == "model"]
    for path in (folder / RUN_CONFIG, *(step / AUTOMODEL_RECIPE for step in (*steps, folder))):
        # People call ours config.yaml too, and its frame settings are no record of training.
        if path.is_file() and (values := read_yaml_mapping(path)).keys() - set(KEYS):
            return Recipe(path, values)
    exported = read_json(folder / "config.json").get(EXPORTED_KEY)
    return Recipe(folder / "config.json", exported) if isinstance(exported, dict) else None
