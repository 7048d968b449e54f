"""The files that a run's model comes from."""

import copy
import json
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from avlm.checkpoints import locate
from avlm.checkpoints.fingerprint import fingerprint, matches_format_1
from avlm.checkpoints.locate import ADAPTER_CONFIG, SMALL_FILES, Checkpoint, read_json
from avlm.checkpoints.megatron.index import Iteration
from avlm.checkpoints.model_files import ModelFiles, Reader
from avlm.checkpoints.vocabulary import require_same_tokenizer
from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.families.adapter_extras import AdapterExtras, find_extras

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_PROCESSOR_SETTINGS = (*_PROCESSOR_FILES, "video_preprocessor_config.json")
ABOUT_THE_FILE = ("processor_class", "auto_map", "transformers_version", "_from_model_config")  # keys that set nothing


@dataclass(frozen=True)
class ModelSources:
    """A checkpoint, its adapter, and the folder that supplies what they lack."""

    checkpoint: Checkpoint
    adapter: Path | None = None
    fallback: Path | None = None  # hf_model_path, if the checkpoint lacks something or its code is wanted
    megatron_adapter: Iteration | None = None  # what `adapter` holds, if Megatron-Bridge wrote it
    reader: Reader = "avlm or transformers"  # of the checkpoint
    extras: AdapterExtras = field(default_factory=AdapterExtras)
    shown_like: Path | None = None  # an adapter that lends only its frame and processor settings
    megatron_shown_like: Iteration | None = None

    def folder_with(self, *names: str) -> Path:
        """The checkpoint's folder, unless only the fallback holds one of these files."""
        folders = [self.checkpoint.folder, *filter(None, [self.fallback])]
        return next((folder for folder in folders if _holds_any(folder, names)), self.checkpoint.folder)

    @property
    def config_folder(self) -> Path:
        return self.folder_with("config.json")

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder_with(*_TOKENIZER_FILES)

    @property
    def processor_folder(self) -> Path:
        return self.folder_with(*_PROCESSOR_FILES)

    @property
    def trained_processor_folder(self) -> Path | None:
        """Where the processor settings lie that replace the base's."""
        return self.shown_like or self.extras.folder

    @property
    def last_bridge_training(self) -> Iteration | None:
        """Another writer's adapter doesn't hide its base's, as it may have been converted from one of Bridge's."""
        base = self.checkpoint.megatron
        return self.megatron_adapter or (base if base and base.is_trained else None)

    def fit_to_adapter(self, processor: Any) -> None:
        """Gives the base's processor the adapter's chat template, and refuses an adapter with another tokenizer.

        The processor is the run's own, and its tokenizer may be shared.
        """
        if self.extras.folder and not self.extras.are_left_out:
            require_same_tokenizer(self.extras.folder, processor.tokenizer, [self.tokenizer_folder, self.config_folder])
        if template := self.extras.template:
            processor.tokenizer = copy.copy(processor.tokenizer)
            processor.chat_template = processor.tokenizer.chat_template = template.text

    def chat_template(self) -> str | None:
        """The template, if it has a file of its own and isn't part of the tokenizer's config."""
        folder = self.checkpoint.folder if self.tokenizer_folder == self.checkpoint.folder else None
        folder = folder or self.folder_with("chat_template.jinja", "chat_template.json")
        if (folder / "chat_template.jinja").exists():
            return (folder / "chat_template.jinja").read_text(encoding="utf-8")
        return read_json(folder / "chat_template.json").get("chat_template")

    def files(self) -> dict[str, ModelFiles]:
        """By the name of their fingerprint."""
        folders = (self.checkpoint.folder, *filter(None, [self.fallback]))
        iteration = self.checkpoint.megatron or self.checkpoint.torch_save
        files = {"weights": ModelFiles(folders, self.checkpoint.weight_files, iteration, self.reader)}
        if self.adapter:
            weights = (locate.adapter_weights(self.adapter), *self.extras.weights)
            files["adapter"] = ModelFiles((self.adapter,), weights, self.megatron_adapter)
        if self.shown_like:
            settings = (self.shown_like / name for name in _PROCESSOR_SETTINGS)
            files["shown_like"] = ModelFiles((), tuple(path for path in settings if path.is_file()))
        return files

    def fingerprints(self, take: Callable[[ModelFiles], str] = fingerprint) -> dict[str, str | None]:
        found = {name: take(files) for name, files in self.files().items()}
        return {"adapter": None, "shown_like": None} | found

    def unchanged_since_format_1(self, recorded: Mapping[str, str | None]) -> list[str]:
        """The names of those fingerprints, taken by that format's rule, that are of these files."""
        return [name for name, files in self.files().items() if matches_format_1(files, recorded.get(name) or "")]


def how_shown(sources: ModelSources) -> Hashable:
    """Equal for runs on one base whose adapters, or `shown_like`, give them the same processor settings."""
    folder = sources.adapter or sources.shown_like
    settings = _processor_settings(folder) if folder else {}
    return json.dumps({} if settings == _processor_settings(sources.processor_folder) else settings, sort_keys=True)


def _processor_settings(folder: Path) -> dict[str, Any]:
    def essence(values: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in values.items() if key not in (*ABOUT_THE_FILE, "chat_template")}
        return {key: essence(value) if isinstance(value, dict) else value for key, value in kept.items()}

    return {name: settings for name in _PROCESSOR_SETTINGS if (settings := essence(read_json(folder / name)))}


def find_sources(spec: ModelSpec, through_transformers: bool) -> ModelSources:
    """`through_transformers` says that `from_pretrained` will read the files, and so knows only its own format."""
    adapter, megatron_adapter = _find_adapter(spec)
    checkpoint = locate.find_checkpoint(spec.weights.model_path, spec.cite("model_path"))
    _check_megatron_settings(spec, [checkpoint.megatron, megatron_adapter], through_transformers)
    _check_adapter_beside(spec, checkpoint, through_transformers)
    if checkpoint.torch_save and through_transformers:
        raise RefusedError(
            f"{checkpoint.folder} is in NeMo AutoModel's torch_save format, which transformers can't read; "
            "it needs model_name: nemotron_omni_hf, without trust_remote_code"
        )
    if adapter and checkpoint.is_sft and not spec.weights.allow_adapter_on_sft:
        raise RefusedError(
            f"{spec.cite('model_path')} is an SFT checkpoint, and {spec.cite('adapter_path')} would be merged "
            "on top of it. Give the adapter's base model as model_path, or drop the adapter with ADAPTER_PATH=none. "
            "If it really was trained on this checkpoint, set allow_adapter_on_sft: true."
        )
    needed = [("config.json",), _TOKENIZER_FILES, _PROCESSOR_FILES]
    lacking = [names for names in needed if not _holds_any(checkpoint.folder, names)]
    fallback = None
    if spec.weights.hf_model_path and (lacking or spec.weights.trust_remote_code):
        patterns = (*SMALL_FILES, "*.py") if spec.weights.trust_remote_code else SMALL_FILES
        fallback = locate.fetch(spec.weights.hf_model_path, spec.cite("hf_model_path"), patterns)
        lacking = [names for names in lacking if not _holds_any(fallback, names)]
    if lacking:
        raise RefusedError(f"{checkpoint.folder} has no {lacking[0][0]}; set hf_model_path to a model that has one")
    reader: Reader = "remote code" if spec.weights.trust_remote_code else "avlm or transformers"
    return _with_extras(spec, ModelSources(checkpoint, adapter, fallback, megatron_adapter, reader))


def find_foreign_sources(spec: ModelSpec, run_dir: Path | None) -> ModelSources:
    """A plug-in's files may be in any format, so all count as its weights, but for the runs that are kept there."""
    adapter, megatron_adapter = _find_adapter(spec)
    _check_megatron_settings(spec, [megatron_adapter], through_transformers=True)
    place = Path(spec.weights.model_path)
    if place.is_file():
        files = [place]
    else:
        place = locate.fetch(spec.weights.model_path, spec.cite("model_path"), ("*",))
        files = [file for file in place.rglob("*") if "__pycache__" not in file.parts]
        if run_dir:
            is_among_runs = place.resolve().is_relative_to(run_dir.parent.resolve())
            outputs = (run_dir if is_among_runs else run_dir.parent).resolve()
            files = [file for file in files if not file.resolve().is_relative_to(outputs)]
    return _with_extras(spec, ModelSources(Checkpoint(place, tuple(files)), adapter, reader="plug-in"))


def _find_adapter(spec: ModelSpec) -> tuple[Path | None, Iteration | None]:
    path = spec.weights.adapter_path
    if path and spec.weights.shown_like:
        raise RefusedError(
            f"{spec.cite('shown_like')} is for a run without an adapter, not {spec.cite('adapter_path')}"
        )
    return locate.find_adapter(path, spec.cite("adapter_path")) if path else (None, None)


def _with_extras(spec: ModelSpec, sources: ModelSources) -> ModelSources:
    if spec.weights.shown_like:
        folder, iteration = locate.find_adapter(spec.weights.shown_like, spec.cite("shown_like"))
        return replace(sources, shown_like=folder, megatron_shown_like=iteration)
    if sources.adapter is None:
        return sources
    return replace(sources, extras=find_extras(spec, sources.adapter, sources.checkpoint, sources.fallback))


def _check_adapter_beside(spec: ModelSpec, checkpoint: Checkpoint, through_transformers: bool) -> None:
    problem = f"{spec.cite('model_path')} holds both whole weights and an adapter"
    if through_transformers and (checkpoint.folder / ADAPTER_CONFIG).exists():
        raise RefusedError(
            f"{problem}, which transformers would apply whatever adapter_path says. "
            "Move the adapter to a folder of its own, and give that as adapter_path if it is wanted."
        )
    if checkpoint.adapter_beside and not spec.weights.adapter_path and not spec.is_set("adapter_path"):
        raise RefusedError(
            f"{problem}. Set adapter_path to {checkpoint.adapter_beside} to merge the adapter, "
            "or to none to run the weights as they are."
        )


def _check_megatron_settings(spec: ModelSpec, candidates: list[Iteration | None], through_transformers: bool) -> None:
    iterations = list(filter(None, candidates))
    if iterations and through_transformers:
        raise RefusedError(
            f"{iterations[0].folder} is a Megatron checkpoint; "
            "it needs model_name: nemotron_omni_mbridge, without trust_remote_code"
        )
    if spec.weights.is_fsdp is None:
        return
    if not iterations:
        warn(f"{spec.cite('is_fsdp')} has no effect: it describes Megatron checkpoints")
    for iteration in iterations:
        if spec.weights.is_fsdp != (iteration.format == "fsdp_dtensor"):
            warn(f"{spec.cite('is_fsdp')}, but {iteration.folder} is {iteration.format} and is read as that")


def _holds_any(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).exists() for name in names)
