"""The weights in an adapter's folder: its own, and what training saved beside it. Needs no torch."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path

from avlm.checkpoints.locate import WEIGHT_SUFFIXES
from avlm.errors import RefusedError, list_names

# LLaVA's and Qwen-VL's trainers keep the fully trained modules, such as the projector, under these names.
_TRAINED_WITH_THE_ADAPTER = re.compile(r"non_lora_(trainables|state_dict)\.(bin|pt|pth|safetensors)")
# What trainers need in order to resume, and the adapter again in another format. Whole words: a resampler is a module.
_NO_OTHER_WEIGHTS = re.compile(
    r"(?<![a-z])(optim(izer)?|scheduler|scaler|rng|random_state|train(er|ing)?_(args|state)|recipe_state"
    r"|data_?loader|sampler)s?(?![a-z])"
    r"|^dl_state|^custom_checkpoint_|^pytorch_model_fsdp|^common\.pt$|^adapter_model\."
)
_WHOLE_MODEL = ("model.", "model-", "pytorch_model")
_MODULE_FOLDER = re.compile(r"projector|connector|merger|resampler|tower|encoder")


def weights_beside(folder: Path, is_the_models_folder: bool, base: Collection[Path]) -> tuple[Path, ...]:
    """The files whose tensors replace the base's. Any other weights are refused, as their purpose is unknown."""
    modules = [inner for inner in folder.iterdir() if inner.is_dir() and _MODULE_FOLDER.search(inner.name)]
    files = sorted(file for place in (folder, *modules) for file in place.iterdir() if _holds_weights(file))
    trained = tuple(file for file in files if _TRAINED_WITH_THE_ADAPTER.fullmatch(file.name))
    others = [file for file in files if file not in trained and file not in base]
    if is_the_models_folder:
        others = [file for file in others if not file.name.startswith(_WHOLE_MODEL)]
    if others:
        raise RefusedError(
            f"{folder} holds weights beside its adapter: {list_names([str(f.relative_to(folder)) for f in others])}. "
            "If they were trained with it, save them as non_lora_trainables.bin or non_lora_trainables.safetensors, "
            "under the model's names, and they replace the base's. Otherwise move them out of that folder"
        )
    return trained


def _holds_weights(file: Path) -> bool:
    if file.suffix not in WEIGHT_SUFFIXES or file.name.startswith(".") or _NO_OTHER_WEIGHTS.search(file.name.lower()):
        return False
    try:
        with zipfile.ZipFile(file) as archive:
            (pickled,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(pickled) as stream:
                outline = stream.read(1 << 24)
    except (OSError, ValueError, zipfile.BadZipFile):  # not a file of `torch.save`
        return not file.is_dir()
    return b"_rebuild_" in outline and b"param_groups" not in outline  # it has tensors, and they aren't an optimizer's
