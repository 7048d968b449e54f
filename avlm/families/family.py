"""What avlm asks of a family of models. Needs no torch, so a family's loader is imported only when it loads."""

import json
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING

from avlm.checkpoints.locate import read_json
from avlm.config.parallelism import wants_split
from avlm.config.part import Part
from avlm.config.spec import AnySpec, ModelSpec
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.families.generation_options import needs_generate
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
    abilities: tuple[str, ...] = ()  # those of `_special_keys` that it follows
    model_types: tuple[str, ...] = ()  # of config.json, if it is made for these alone
    is_only_faster: bool = False  # whether `hf_vlm` runs those rightly too
    others: tuple["Family", ...] = ()  # the table of loaders fills this in, so that a refusal can name the right one

    def require_supported(self, spec: ModelSpec) -> None:
        """Refuses the settings that this family would ignore."""
        for ability, key in _special_keys(spec).items():
            if key and ability not in self.abilities:
                able = " or ".join(other.names[0] for other in self.others if ability in other.abilities)
                raise RefusedError(f"{spec.cite(key)} needs model_name {able}, not {spec.cite('model_name')}")

    def inspect(self, spec: ModelSpec) -> ModelSources:
        """Finds the model's files, and reads none of its weights."""
        sources = find_sources(spec, through_transformers=True)
        self._require_suited(spec, sources)
        return sources

    def _owner(self, sources: ModelSources) -> "Family | None":
        """The other family that is made for this model. A plug-in is its user's choice, and may have no config."""
        kind = None if sources.reader == "plug-in" else model_type_of(sources)
        return next((other for other in self.others if kind in other.model_types), None)

    def _require_suited(self, spec: ModelSpec, sources: ModelSources) -> None:
        if (owner := self._owner(sources)) and (self.model_types or not owner.is_only_faster):
            kind = model_type_of(sources)
            raise RefusedError(f"{spec.cite('model_path')} is a {kind} model; use model_name: {owner.names[0]}")

    def as_trained(self, spec: AnySpec, sources: ModelSources) -> AnySpec:
        """The settings, with training's value for each key that is unset, and the file that records it as source."""
        return with_trained_frames(spec, sources)

    def load_key(self, spec: ModelSpec, sources: ModelSources) -> str:
        """Runs with equal keys can share one load and one started engine. `spec` is `as_trained`."""
        return json.dumps(self.build(spec, sources), default=str)

    def build(self, spec: ModelSpec, sources: ModelSources) -> dict[str, object]:
        """All that a loaded model can't change."""
        return {
            "loader": spec.weights.model_name,
            "base": (sources.checkpoint.folder, sources.fallback),
            "model code": spec.weights.trust_remote_code,
            "execution": spec.execution.model_dump(exclude={*Part.model_fields}),
            "engine": spec.execution.engine == "fast" and needs_generate(sources),
        }

    def arithmetic(self, spec: ModelSpec, sources: ModelSources, placement: "Placement") -> str | None:
        """How a load would compute with a quantised checkpoint, which a resume must keep. None for any other."""
        return None

    def load(self, spec: ModelSpec, sources: ModelSources, placement: "Placement") -> "LoadedModel":
        self._require_suited(spec, sources)
        if (owner := self._owner(sources)) and spec.execution.engine == "fast":
            warn(f"model_name: {owner.names[0]} runs this model far faster than {spec.cite('model_name')}")
        return self._guarded(import_module(self.loader).load(spec, sources, placement), self.build(spec, sources))

    def _guarded(self, loaded: "LoadedModel", build: dict[str, object]) -> "LoadedModel":
        """A variant of another build would be a mixed model, and raise no error."""
        if (make := loaded.variant) is None:
            return loaded

        def variant(spec: ModelSpec, sources: ModelSources) -> "LoadedModel":
            if changes := [name for name, value in self.build(spec, sources).items() if value != build.get(name)]:
                raise RefusedError(f"this run needs a load of its own, as it has another {' and '.join(changes)}")
            return self._guarded(make(spec, sources), build)

        return replace(loaded, variant=variant)

    def load_dry(self, spec: ModelSpec, sources: ModelSources, placement: "Placement") -> "LoadedModel | None":
        """On the meta device. None if the family can't load without reading the weights."""
        return self.load(spec, sources, placement)


def model_type_of(sources: ModelSources) -> str | None:
    return read_json(sources.config_folder / "config.json").get("model_type")


def _special_keys(spec: ModelSpec) -> dict[str, str | None]:
    """For each thing that not every family can do, the key that asks for it, if one does."""
    return {
        "megatron": "engine" if spec.execution.engine == "megatron" else None,
        "split": wants_split(spec.execution),
        "projector": "vision_projector_activation" if spec.weights.vision_projector_activation != "relu2" else None,
        "audio scale": "audio_scale_input" if spec.weights.audio_scale_input is not None else None,
        "pruning": "video_pruning_rate" if spec.view.video_pruning_rate else None,
        "processor kwargs": "processor_kwargs" if spec.view.processor_kwargs else None,
    }
