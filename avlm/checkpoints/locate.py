"""Finds the weights behind a path or hub id, by what the folders hold and never by their names."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from avlm.checkpoints.megatron.index import METADATA, RUN_CONFIG, Iteration, is_iteration, read_iteration
from avlm.config.environment import local_files_only
from avlm.console import console
from avlm.errors import RefusedError, list_names

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PICKLED_ADAPTER = "adapter_model.bin"
AUTOMODEL_RECIPE = "config.yaml"
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".npz", ".npy", ".h5", ".msgpack")
# Of an adapter on the hub: all that may belong to the trained model, but no earlier step or optimizer.
_ADAPTER_FILES = (*SMALL_FILES, AUTOMODEL_RECIPE, "*.jinja2", "*.j2", *(f"*{suffix}" for suffix in WEIGHT_SUFFIXES))
_TRAINING_STATE = ("checkpoint-*/*", "*optimizer*", "*optim[._/]*")
_RANK_SHARDS = "shard-*-model-*.safetensors"
_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Checkpoint:
    """A whole model's weights on disk, in any format."""

    folder: Path  # holds the config and the processor
    weight_files: tuple[Path, ...]
    is_sft: bool = False  # saved by a training run
    is_consolidated: bool = True
    megatron: Iteration | None = None  # then there are no weight files, config or processor
    adapter_beside: Path | None = None  # the folder of an adapter that lies with the weights
    torch_save: Iteration | None = None  # NeMo AutoModel's format of that name, which has no config or processor


def find_checkpoint(path: str, cited: str) -> Checkpoint:
    """`cited` names the setting in messages."""
    folder = _follow_latest(fetch(path, cited, (*SMALL_FILES, AUTOMODEL_RECIPE, "*.safetensors")), cited).resolve()
    checkpoint = _checkpoint_in(folder, cited)
    return replace(checkpoint, adapter_beside=_adapter_folder(folder) or _adapter_folder(checkpoint.folder))


def _checkpoint_in(folder: Path, cited: str) -> Checkpoint:
    for model in (folder / "model", folder):
        shards = tuple(sorted(model.glob(_RANK_SHARDS)))
        consolidated = model / "consolidated"
        # The index is written last, so beside shards it alone says that consolidation is complete.
        if _is_filled(consolidated / INDEX) or (not shards and _is_filled(consolidated / "model.safetensors")):
            return Checkpoint(consolidated, _weight_files(consolidated), is_sft=True)
        if shards:
            return Checkpoint(model / ".hf_metadata", shards, is_sft=True, is_consolidated=False)
        if saved := _torch_save_in(model):
            # The recipe stands in for the processor's files, so it is a part of the model.
            files = (model / METADATA, *sorted(model.glob("*.distcp")), *model.parent.glob(AUTOMODEL_RECIPE))
            return Checkpoint(model, files, is_sft=True, is_consolidated=False, torch_save=saved)
    if _is_filled(folder / INDEX) or _is_filled(folder / "model.safetensors"):
        in_a_step = folder.parts[-2:] == ("model", "consolidated") or (folder.parent / ".hf_metadata").is_dir()
        return Checkpoint(folder, _weight_files(folder), is_sft=in_a_step)
    if is_iteration(folder) and not (iteration := read_iteration(folder)).is_adapter:
        return Checkpoint(folder, (), is_sft=iteration.is_trained, megatron=iteration)

    if _adapter_folder(folder) or is_iteration(folder):
        raise RefusedError(f"{cited} is a LoRA adapter; give it as adapter_path, and its base model as model_path")
    raise RefusedError(f"{cited}: found no complete weights in {folder}{_mention_steps(folder)}")


def _torch_save_in(folder: Path) -> Iteration | None:
    """It has Megatron's files but for the run's config, and the hub's names for the tensors."""
    if not is_iteration(folder) or (folder / RUN_CONFIG).exists():
        return None
    saved = read_iteration(folder, has_run_config=False)
    return None if any(".decoder.layers." in key for key in saved.weights) else saved


def find_adapter(path: str, cited: str) -> tuple[Path, Iteration | None]:
    """Its folder and, if Megatron-Bridge wrote it, what that holds."""
    folder = _follow_latest(fetch(path, cited, _ADAPTER_FILES, _TRAINING_STATE), cited).resolve()
    found = _adapter_folder(folder)
    if found is None and any(map(_torch_save_in, (folder / "model", folder))):
        raise RefusedError(f"{cited} is a whole model in NeMo AutoModel's torch_save format; give it as model_path")
    if found is None and is_iteration(folder):
        if not (iteration := read_iteration(folder)).is_adapter:
            raise RefusedError(f"{cited} holds no LoRA tensors; if it is a whole model, give it as model_path")
        return folder, iteration
    if found is None:
        raise RefusedError(f"{cited}: found no {ADAPTER_CONFIG} in {folder} or its model/{_mention_steps(folder)}")
    if not _is_filled(adapter_weights(found)):
        raise RefusedError(f"{cited}: {adapter_weights(found)} is missing or empty")
    return found, None


def adapter_weights(folder: Path) -> Path:
    """As PEFT chooses between its two formats."""
    is_pickled = not (folder / ADAPTER_WEIGHTS).exists() and (folder / _PICKLED_ADAPTER).exists()
    return folder / (_PICKLED_ADAPTER if is_pickled else ADAPTER_WEIGHTS)


def fetch(path: str, cited: str, patterns: tuple[str, ...], skipped: tuple[str, ...] = ()) -> Path:
    """The folder itself, or the hub cache's copy of those files of a model id."""
    if Path(path).is_dir():
        return Path(path)
    if Path(path).exists():
        raise RefusedError(f"{cited} is a file; give its folder")
    if not _HUB_ID.fullmatch(path):
        raise RefusedError(f"{cited} does not exist")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not console.is_terminal:
        disable_progress_bars()
    try:
        return Path(
            snapshot_download(
                path, allow_patterns=list(patterns), ignore_patterns=list(skipped), local_files_only=local_files_only()
            )
        )
    except Exception as error:  # the hub, its HTTP client and the cache each have their own
        cause = str(error).strip().split("\n")[0]
        raise RefusedError(
            f"{cited} is neither a folder nor a model that can be fetched ({cause}). "
            f"For an offline node, run `hf download {path}` first, with the same HF_HOME."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """A checkpoint's JSON file; empty if there is none."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RefusedError(f"can't read {path}: {error}") from None
    if not isinstance(content, dict):
        raise RefusedError(f"{path} should hold a JSON object")
    return content


def pin_latest(path: str, cited: str) -> str:
    """The folder that a path leads to now, through LATEST and other links. A hub id stays as it is."""
    return str(_follow_latest(Path(path), cited).resolve()) if Path(path).is_dir() else path


def _follow_latest(folder: Path, cited: str) -> Path:
    if (folder / (pointer := "LATEST")).is_symlink() or (folder / pointer).is_dir():
        step = (folder / pointer).resolve()
    elif (folder / (pointer := "LATEST.txt")).is_file():
        step = folder / _read_pointer(folder / pointer)
    elif (folder / (pointer := _MEGATRON_TRACKER)).is_file():
        number = _read_pointer(folder / pointer)
        step = folder / (f"iter_{int(number):07}" if number.isdecimal() else number)
    else:
        return folder
    if not step.is_dir():
        raise RefusedError(f"{cited}: {pointer} points at {step}, which does not exist")
    return step


def _read_pointer(path: Path) -> str:
    if not (text := path.read_text(errors="replace").strip("\0 \t\r\n")):
        raise RefusedError(f"{path} is empty; point at one of the folders beside it")
    return text


def _adapter_folder(folder: Path) -> Path | None:
    return next((place for place in (folder, folder / "model") if (place / ADAPTER_CONFIG).exists()), None)


def _mention_steps(folder: Path) -> str:
    steps = sorted(step.name for step in (*folder.glob("epoch_*_step_*"), *folder.glob("iter_*")))
    return f"; nothing says which is the latest, so point at one of its steps: {list_names(steps)}" if steps else ""


def _is_filled(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _weight_files(folder: Path) -> tuple[Path, ...]:
    if not _is_filled(folder / INDEX):
        return (folder / "model.safetensors",)
    if _is_filled(folder / "model.safetensors"):
        listed = set(read_json(folder / INDEX).get("weight_map", {}).values())
        if listed != {"model.safetensors"}:
            raise RefusedError(
                f"{folder} holds both model.safetensors and an index of other shards; remove the stale one"
            )
    names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise RefusedError(f"{folder} lacks {list_names(missing)}, which its {INDEX} lists")
    return tuple(folder / name for name in names)
