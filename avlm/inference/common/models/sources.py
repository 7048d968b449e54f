"""The files that a run's model comes from."""

from dataclasses import dataclass
from pathlib import Path

from avlm.checkpoints.fingerprint import fingerprint
from avlm.checkpoints.locate import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    SMALL_FILES,
    Checkpoint,
    fetch,
    find_adapter,
    find_checkpoint,
    read_json,
)
from avlm.checkpoints.megatron.index import Iteration
from avlm.config.settings import OMNI_LOADERS, Settings
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.inference.common.models import BUILT_IN

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class ModelSources:
    checkpoint: Checkpoint
    adapter: Path | None = None
    fallback: Path | None = None  # hf_model_path, if the checkpoint lacks something or its code is wanted
    megatron_adapter: Iteration | None = None  # what `adapter` holds, if Megatron-Bridge wrote it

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

    def chat_template(self) -> str | None:
        """The template, if it has a file of its own and isn't part of the tokenizer's config."""
        folder = self.checkpoint.folder if self.tokenizer_folder == self.checkpoint.folder else None
        folder = folder or self.folder_with("chat_template.jinja", "chat_template.json")
        if (folder / "chat_template.jinja").exists():
            return (folder / "chat_template.jinja").read_text(encoding="utf-8")
        return read_json(folder / "chat_template.json").get("chat_template")

    def fingerprints(self) -> dict[str, str | None]:
        folders = [self.checkpoint.folder, *filter(None, [self.fallback])]
        weights, adapter = fingerprint(folders, self.checkpoint.weight_files, self.checkpoint.megatron), None
        if self.adapter:
            adapter = fingerprint([self.adapter], [self.adapter / ADAPTER_WEIGHTS], self.megatron_adapter)
        return {"weights": weights, "adapter": adapter}


def find_sources(settings: Settings) -> ModelSources:
    adapter, megatron_adapter = None, None
    if settings.adapter_path:
        adapter, megatron_adapter = find_adapter(settings.adapter_path, settings.cite("adapter_path"))
    if settings.model_name not in BUILT_IN:
        _check_megatron_settings(settings, [megatron_adapter])
        return ModelSources(_foreign_checkpoint(settings), adapter)

    checkpoint = find_checkpoint(settings.model_path, settings.cite("model_path"))
    _check_megatron_settings(settings, [checkpoint.megatron, megatron_adapter])
    _check_adapter_beside(settings, checkpoint)
    if adapter and checkpoint.is_sft and not settings.allow_adapter_on_sft:
        raise RefusedError(
            f"{settings.cite('model_path')} is an SFT checkpoint, and {settings.cite('adapter_path')} would be merged "
            "on top of it. Give the adapter's base model as model_path, or drop the adapter with ADAPTER_PATH=none. "
            "If it really was trained on this checkpoint, set allow_adapter_on_sft: true."
        )
    needed = [("config.json",), _TOKENIZER_FILES, _PROCESSOR_FILES]
    lacking = [names for names in needed if not _holds_any(checkpoint.folder, names)]
    fallback = None
    if settings.hf_model_path and (lacking or settings.trust_remote_code):
        patterns = (*SMALL_FILES, "*.py") if settings.trust_remote_code else SMALL_FILES
        fallback = fetch(settings.hf_model_path, settings.cite("hf_model_path"), patterns)
        lacking = [names for names in lacking if not _holds_any(fallback, names)]
    if lacking:
        raise RefusedError(f"{checkpoint.folder} has no {lacking[0][0]}; set hf_model_path to a model that has one")
    return ModelSources(checkpoint, adapter, fallback, megatron_adapter)


def _check_adapter_beside(settings: Settings, checkpoint: Checkpoint) -> None:
    problem = f"{settings.cite('model_path')} holds both whole weights and an adapter"
    uses_from_pretrained = settings.model_name not in OMNI_LOADERS or settings.trust_remote_code
    if uses_from_pretrained and (checkpoint.folder / ADAPTER_CONFIG).exists():
        raise RefusedError(
            f"{problem}, which transformers would apply whatever adapter_path says. "
            "Move the adapter to a folder of its own, and give that as adapter_path if it is wanted."
        )
    if checkpoint.adapter_beside and not settings.adapter_path and not settings.is_set("adapter_path"):
        raise RefusedError(
            f"{problem}. Set adapter_path to {checkpoint.adapter_beside} to merge the adapter, "
            "or to none to run the weights as they are."
        )


def _check_megatron_settings(settings: Settings, candidates: list[Iteration | None]) -> None:
    iterations = list(filter(None, candidates))
    if iterations and (settings.model_name not in OMNI_LOADERS or settings.trust_remote_code):
        raise RefusedError(
            f"{iterations[0].folder} is a Megatron checkpoint; "
            "it needs model_name: nemotron_omni_mbridge, without trust_remote_code"
        )
    _check_projector_activation(settings, iterations)
    if settings.is_fsdp is None or settings.model_name != "nemotron_omni_mbridge":
        return
    if not iterations:
        warn(f"{settings.cite('is_fsdp')} has no effect: it describes Megatron checkpoints")
    for iteration in iterations:
        if settings.is_fsdp != (iteration.format == "fsdp_dtensor"):
            warn(f"{settings.cite('is_fsdp')}, but {iteration.folder} is {iteration.format} and is read as that")


def _check_projector_activation(settings: Settings, iterations: list[Iteration]) -> None:
    """The base comes before its adapter, so the last iteration is the one that was trained last."""
    key = "vision_projector_activation"
    from_0_5 = [iteration for iteration in iterations if iteration.is_from_bridge_0_5]
    if from_0_5 and not settings.is_set(key):
        warn(
            f"{from_0_5[-1].folder} is from Bridge 0.5 and doesn't record its vision projector's activation, so relu2 "
            f"is assumed. Set {key}: relu if it was tuned on stock 0.5, and relu2 otherwise"
        )
    if settings.vision_projector_activation == "relu" and iterations and not iterations[-1].is_from_bridge_0_5:
        warn(f"{settings.cite(key)}, but {iterations[-1].folder} is from Bridge 0.8, which trains with relu2")


def _foreign_checkpoint(settings: Settings) -> Checkpoint:
    """A plug-in's files may be in any format, so all of them count as its weights."""
    path = Path(settings.model_path)
    if path.is_file():
        return Checkpoint(path, (path,))
    folder = fetch(settings.model_path, settings.cite("model_path"), ("*",))
    return Checkpoint(folder, tuple(file for file in folder.rglob("*") if "__pycache__" not in file.parts))


def _holds_any(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).exists() for name in names)
