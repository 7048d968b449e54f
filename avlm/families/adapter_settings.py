"""The processor settings and the generation config that training saved beside an adapter. They replace the base's."""

import copy
from pathlib import Path
from typing import Any

import transformers

from avlm.checkpoints.locate import read_json
from avlm.checkpoints.vocabulary import as_token_ids
from avlm.errors import RefusedError
from avlm.families.generation_options import GENERATION_CONFIG
from avlm.families.sources import ABOUT_THE_FILE, ModelSources

_NESTED = "processor_config.json"
_OWN_FILES = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}


def processor_for(base_processor: Any, sources: ModelSources) -> Any:
    """A run's copy of the processor that transformers or a plug-in built from the base's files."""
    processor = copy.copy(base_processor)
    sources.fit_to_adapter(processor)
    folder, base = sources.trained_processor_folder, sources.processor_folder
    if folder is None:
        return processor
    for name in _OWN_FILES:
        # Before video processors had settings of their own, the image processor's served both.
        has_own = _stored(folder, name)[0] or _stored(base, name)[0]
        kept_as = name if has_own or not hasattr(processor, name) else "image_processor"
        values, path = _stored(folder, kept_as)
        if values and _essence(values) != _essence(_stored(base, kept_as)[0]):
            _replace_part(processor, name, values, path, sources)
    stored = read_json(base / _NESTED)
    for key, value in _essence(read_json(folder / _NESTED)).items():
        if key in _OWN_FILES or key == "chat_template" or isinstance(value, dict) or value == stored.get(key):
            continue
        if getattr(processor, key, value) != value and sources.extras.accepts(key, folder / _NESTED):
            setattr(processor, key, value)
    return processor


def _stored(folder: Path, name: str) -> tuple[dict[str, Any], Path]:
    """That part's settings and their file, as transformers looks for them."""
    if isinstance(nested := read_json(folder / _NESTED).get(name), dict):
        return nested, folder / _NESTED
    return read_json(folder / _OWN_FILES[name]), folder / _OWN_FILES[name]


def _replace_part(processor: Any, name: str, values: dict[str, Any], path: Path, sources: ModelSources) -> None:
    try:
        part = getattr(processor, name)
        trained = type(part).from_dict(values)
        is_same = _essence(trained.to_dict()) == _essence(part.to_dict())
    except (AttributeError, TypeError, ValueError) as error:
        if not sources.extras.are_left_out:
            raise RefusedError(
                f"{path} has other settings than the base's, which its {name} can't take ({error}). "
                "Copy the base's over them if the adapter was trained with those"
            ) from None
        trained, is_same = None, False
    if not is_same and sources.extras.accepts(f"{name} settings", path):
        setattr(processor, name, trained)


def generation_config_for(base: Any, sources: ModelSources) -> Any:
    """The adapter's if it has one. The base's end tokens stay, as a trainer may save just one of them."""
    folder = sources.extras.folder
    if folder is None or not (folder / GENERATION_CONFIG).exists():
        return base
    try:
        trained = transformers.GenerationConfig.from_pretrained(folder)
    except (OSError, TypeError, ValueError) as error:
        if not sources.extras.are_left_out:
            raise RefusedError(f"can't read {folder / GENERATION_CONFIG}: {error}") from None
        return base
    ends = as_token_ids(base.eos_token_id)
    added = [token for token in as_token_ids(trained.eos_token_id) if token not in ends]
    trained.eos_token_id = [*ends, *added] if added else base.eos_token_id
    trained.bos_token_id, trained.pad_token_id = base.bos_token_id, base.pad_token_id
    if _essence(trained.to_diff_dict()) == _essence(base.to_diff_dict()):
        return base
    return trained if sources.extras.accepts("generation config", folder / GENERATION_CONFIG) else base


def _essence(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in ABOUT_THE_FILE}
