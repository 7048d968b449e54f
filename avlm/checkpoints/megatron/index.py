"""What one saved iteration holds, and where. Needs no torch."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from avlm.checkpoints.megatron import inert_pickle
from avlm.config.yaml_file import require_within_limits
from avlm.errors import RefusedError, list_names

METADATA = ".metadata"
RUN_CONFIG = "run_config.yaml"
_OPTIMIZER = re.compile(r"^(chained_\d+\.)*optimizer")  # expert parallelism chains several optimizers
_NOT_WEIGHTS = re.compile(_OPTIMIZER.pattern + r"|^(opt_param_scheduler|rng_state|rerun_state_machine)|_extra_state")


class Chunk(NamedTuple):
    """A part of a tensor, as a file of `torch.save` inside a rank's file."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    path: Path
    span: range


class Entry(NamedTuple):
    """A tensor as an iteration's index lists it, with the chunks that hold its values."""

    shape: tuple[int, ...]
    dtype: str
    chunks: list[Chunk]


@dataclass(frozen=True)
class Iteration:
    """One step that torch's distributed checkpointing saved."""

    folder: Path
    weights: dict[str, Entry] = field(compare=False)
    run_config: dict[str, Any] = field(compare=False)
    has_optimizer_state: bool

    @property
    def run_config_path(self) -> Path:
        return self.folder / RUN_CONFIG

    @property
    def format(self) -> str:
        return "fsdp_dtensor" if any(key.startswith("model.") for key in self.weights) else "torch_dist"

    @property
    def is_adapter(self) -> bool:
        return any(".adapter." in key for key in self.weights)

    @property
    def is_from_bridge_0_5(self) -> bool:
        return any("llava_model." in key for key in self.weights)

    @property
    def is_trained(self) -> bool:
        """An imported base has none of these."""
        training_settings = (self.section("checkpoint").get("pretrained_checkpoint"), self.run_config.get("train"))
        return self.has_optimizer_state or any(setting is not None for setting in training_settings)

    def saved_size(self, key: str) -> Any:
        """TP or ETP as the save had it. ETP defaults to TP."""
        model = self.section("model")
        return model.get(key) or model.get("tensor_model_parallel_size")

    def ranks_in_fused(self, heights: Iterable[int]) -> int:
        """A fused Mamba tensor holds all of one tensor-parallel rank's sections, of these heights, then the next's."""
        ranks = self.saved_size("tensor_model_parallel_size")
        if not isinstance(ranks, int) or ranks < 1 or any(height % ranks for height in heights):
            raise RefusedError(
                "the order of the rows of Mamba's fused tensors depends on model.tensor_model_parallel_size, "
                f"and {self.run_config_path} has no usable value for it"
            )
        return ranks

    def section(self, name: str) -> dict[str, Any]:
        section = self.run_config.get(name)
        if not isinstance(section, dict):
            return {}
        nested = section.get("transformer")  # where Bridge 0.8's newer kind of model config keeps most settings
        return nested | section if isinstance(nested, dict) else section


def is_iteration(folder: Path) -> bool:
    """Complete or not."""
    return (folder / METADATA).exists() or any(folder.glob("*.distcp"))


def read_iteration(folder: Path, has_run_config: bool = True) -> Iteration:
    for name in (METADATA, RUN_CONFIG) if has_run_config else (METADATA,):
        if not (folder / name).is_file() or not (folder / name).stat().st_size:
            raise RefusedError(f"{folder} is half written: its {name} is missing or empty")
    try:
        with (folder / METADATA).open("rb") as file:
            metadata = inert_pickle.load(file).state
        stored = {}
        for index, info in ((index.state, info.state) for index, info in metadata["storage_data"].items()):
            span = range(info["offset"], info["offset"] + info["length"])
            stored[index["fqn"], tuple(index.get("offset") or ())] = info["relative_path"], span
        paths = {name: folder / name for name, _ in stored.values()}
        entries = {key: entry.state for key, entry in metadata["state_dict_metadata"].items()}
        weights = {
            key: _entry(key, entry, stored, paths)
            for key, entry in entries.items()
            if entry and "chunks" in entry and not _NOT_WEIGHTS.search(key)
        }
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise RefusedError(f"{folder / METADATA} is damaged or half written: {error!r:.200}") from None
    _require_whole_files(folder, list(stored.values()))
    has_optimizer_state = any(_OPTIMIZER.match(key) for key in entries)
    run_config = _read_run_config(folder / RUN_CONFIG) if has_run_config else {}
    return Iteration(folder, weights, run_config, has_optimizer_state)


def _entry(key: str, entry: dict[str, Any], stored: dict[Any, tuple[str, range]], paths: dict[str, Path]) -> Entry:
    chunks = []
    for chunk in entry["chunks"]:
        offsets, shape = _integers(chunk.state["offsets"]), _integers(chunk.state["sizes"])
        if all(shape) and (key, offsets) in stored:  # a chunk with no bytes leaves a gap, which is refused later
            name, span = stored[key, offsets]
            chunks.append(Chunk(offsets, shape, paths[name], span))
    return Entry(_integers(entry["size"]), entry["properties"].state[0].__name__, chunks)


def _integers(values: Any) -> tuple[int, ...]:
    """Sizes get multiplied, and a string or a list among them would be repeated that many times."""
    return tuple(map(operator.index, values))


def _require_whole_files(folder: Path, places: list[tuple[str, range]]) -> None:
    sizes: dict[str, int] = {}
    for name, span in places:
        sizes[name] = max(span.stop, sizes.get(name, 0))
    for name in sizes:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise RefusedError(f"{folder / METADATA} points outside its folder, at {name}")
    if missing := sorted(name for name in sizes if not (folder / name).is_file()):
        raise RefusedError(f"{folder} lacks {list_names(missing)}, which its {METADATA} lists")
    for name, needed in sizes.items():
        if (size := (folder / name).stat().st_size) < needed:
            raise RefusedError(f"{folder / name} is half written: it has {size:,} of {needed:,} bytes")


def _read_run_config(path: Path) -> dict[str, Any]:
    try:
        require_within_limits(text := path.read_text(encoding="utf-8"))
        config = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise RefusedError(f"can't read {path}: {error}") from None
    if not isinstance(config, dict):
        raise RefusedError(f"{path} should hold a mapping")
    return config
