"""The marks that NeMo AutoModel leaves on what it writes. Needs no torch."""

from pathlib import Path

from avlm.checkpoints.locate import Checkpoint, read_json
from avlm.checkpoints.recipe import Recipe

PEFT_CONFIG = "automodel_peft_config.json"
_HEADER_START_BYTES = 1024


def mark_on_adapter(folder: Path) -> Path | None:
    """The file that shows that AutoModel wrote this adapter."""
    return folder / PEFT_CONFIG if (folder / PEFT_CONFIG).is_file() else None


def mark_on_checkpoint(checkpoint: Checkpoint) -> Path | None:
    """The file or folder that shows that AutoModel wrote these weights."""
    if not checkpoint.weight_files:
        return None
    if not checkpoint.is_consolidated:
        return checkpoint.weight_files[0]  # a rank's shard, or the index of torch_save
    if checkpoint.is_sft and (metadata := checkpoint.folder.parent / ".hf_metadata").is_dir():
        return metadata
    # Copied out of its step, it still has a config with every field, which `save_pretrained` never writes.
    for config in (checkpoint.folder / "config.v5.json", checkpoint.folder / "config.json"):
        if "_name_or_path" in read_json(config) and _was_consolidated(checkpoint.weight_files[0]):
            return config
    return None


def _was_consolidated(weights: Path) -> bool:
    """AutoModel writes the header itself, with spaces and the shape first. The safetensors library does neither."""
    with weights.open("rb") as file:
        return b'": {"shape": [' in file.read(_HEADER_START_BYTES)


def is_its_recipe(recipe: Recipe) -> bool:
    return str(recipe.section("model").get("_target_")).startswith("nemo_automodel.")


def trained_its_own_model(recipe: Recipe | None) -> bool:
    """With `force_hf`, it trains the published code in place of its own."""
    return recipe is None or str(recipe.section("model").get("force_hf")).lower() not in ("true", "yes", "on", "1")
