"""An adapter's tensors that are no LoRA factors, and replace the base's."""

import re
from collections.abc import Iterator
from pathlib import Path

from avlm.checkpoints.edits import Edits
from avlm.checkpoints.hf_tensors import open_tensors
from avlm.checkpoints.pickled_tensors import open_pickled_tensors
from avlm.checkpoints.stored import StoredTensor
from avlm.checkpoints.vocabulary import MERGE_FIRST
from avlm.checkpoints.weight_map import WeightMap
from avlm.errors import RefusedError, list_names

_ROW_FOR_EACH_TOKEN = re.compile(r"(^|\.)(embeddings|embed_tokens|lm_head)\.weight$")


def tensors_in(path: Path, unused: re.Pattern[str] | None) -> Iterator[tuple[str, StoredTensor]]:
    """Those of an adapter's file, by their names without PEFT's prefix."""
    tensors = open_tensors([path]) if path.suffix == ".safetensors" else open_pickled_tensors(path)
    for key, tensor in tensors.items():
        name = key.removeprefix("base_model.model.")
        if not (unused and unused.search(name)):
            yield name, tensor


def replacements(path: Path, name: str, tensor: StoredTensor, weights: WeightMap) -> dict[str, StoredTensor]:
    """By target. Empty if the model has no place for the tensor."""
    name = name.replace(".base_layer", "")
    target = weights.targets.get(weights.rename(name)[0])
    needed = tuple(target.shape) if target is not None and _ROW_FOR_EACH_TOKEN.search(name) else tensor.shape
    if needed != tensor.shape and needed[1:] == tensor.shape[1:]:
        change = "grew" if tensor.shape > needed else "shrank"
        raise RefusedError(
            f"{path}: the adapter {change} the vocabulary from {needed[0]:,} to {tensor.shape[0]:,} tokens, in {name}. "
            f"{MERGE_FIRST}"
        )
    try:
        return weights.cut(tensor, weights.places(name, tensor.shape))
    except RefusedError as error:
        raise RefusedError(f"{path}: {error}") from None


def add_whole_weights(edits: Edits, path: Path, weights: WeightMap, unused: re.Pattern[str] | None) -> None:
    """From a file that training saved beside the adapter."""
    strays = []
    for name, tensor in tensors_in(path, unused):
        if not (parts := replacements(path, name, tensor, weights)):
            strays.append(tensor.name)
        for target, part in parts.items():
            first = edits.replacements.setdefault(target, part)
            if first is not part and not first.read().equal(part.read()):
                raise RefusedError(f"{path} holds {name}, and another file of the adapter has other values for it")
    if strays:
        raise RefusedError(f"the model has no place for these tensors of {path}: {list_names(strays)}")
