"""What avlm asks of a family of models. Needs no torch, so a family's loader is imported only when it loads."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from avlm.config.parallelism import wants_split
from avlm.config.spec import AnySpec, ModelSpec
from avlm.errors import RefusedError
from avlm.families.sources import ModelSources, find_sources
from avlm.families.trained_frames import with_trained_frames

if TYPE_CHECKING:
    from avlm.families.loaded import LoadedModel, Placement


@dataclass(frozen=True)
class Family:
    """Models that load and are prompted alike. The methods suit one that transformers reads, and that one rank runs."""

    names: tuple[str, ...]  # as `model_name`
    loader: str  # the module whose `load(spec, sources, placement)` gives a LoadedModel
    exporter: str | None  # the module whose `write(spec, sources, dtype, folder)` saves one

    def require_supported(self, spec: ModelSpec) -> None:
        """Refuses the settings that this family would ignore."""
        if spec.execution.engine == "megatron":
            raise RefusedError(f"{spec.cite('engine')} runs only Nemotron Omni, not {spec.cite('model_name')}")
        if key := wants_split(spec.execution):
            raise RefusedError(f"{spec.cite(key)}: only Nemotron Omni on engine fast or megatron can be split")
        if spec.weights.vision_projector_activation != "relu2":
            raise RefusedError(f"{spec.cite('vision_projector_activation')} is for Nemotron Omni without remote code")
        if spec.value(key := "audio_scale_input") is not None:
            raise RefusedError(f"{spec.cite(key)} is for Nemotron Omni's audio tower, which this model lacks")

    def inspect(self, spec: ModelSpec) -> ModelSources:
        """Finds the model's files, and reads none of its weights."""
        return find_sources(spec, through_transformers=True)

    def as_trained(self, spec: AnySpec, sources: ModelSources) -> AnySpec:
        """The settings, with training's value for each key that is unset, and the file that records it as source."""
        return with_trained_frames(spec, sources)

    def load(self, spec: ModelSpec, sources: ModelSources, placement: "Placement") -> "LoadedModel":
        return import_module(self.loader).load(spec, sources, placement)

    def load_dry(self, spec: ModelSpec, sources: ModelSources, placement: "Placement") -> "LoadedModel | None":
        """On the meta device. None if the family can't load without reading the weights."""
        return self.load(spec, sources, placement)
