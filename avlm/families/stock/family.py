"""transformers' video models and third parties' loaders, as the table of loaders knows them. Needs no torch."""

from importlib.metadata import EntryPoint
from pathlib import Path
from typing import TYPE_CHECKING

from avlm.config.spec import ModelSpec, RunSpec
from avlm.errors import RefusedError
from avlm.families.family import Family
from avlm.families.sources import ModelSources, find_foreign_sources

if TYPE_CHECKING:
    import torch

    from avlm.families.loaded import LoadedModel, Placement


class Stock(Family):
    """Any video model that transformers loads."""

    names: tuple[str, ...] = ("hf_vlm",)

    def load(self, spec: ModelSpec, sources: ModelSources, placement: "Placement") -> "LoadedModel":
        from avlm.families.stock.loader import load

        return load(spec, sources, placement)

    def export(
        self, spec: ModelSpec, sources: ModelSources, dtype: "torch.dtype | None", folder: Path
    ) -> dict[str, str]:
        from avlm.families.stock.loader import write

        return write(spec, sources, dtype, folder)


class PlugIn(Family):
    """A transformers model that another package loads. A login node may lack its entry point, and never loads."""

    loads_dry = False

    def __init__(self, entry_point: EntryPoint | None) -> None:
        self._entry_point = entry_point

    def inspect(self, spec: ModelSpec) -> ModelSources:
        return find_foreign_sources(spec, spec.run_dir if isinstance(spec, RunSpec) else None)

    def load(self, spec: ModelSpec, sources: ModelSources, placement: "Placement") -> "LoadedModel":
        from avlm.families.stock.loader import load_plug_in

        assert self._entry_point is not None
        return load_plug_in(self._entry_point.load(), spec, sources, placement)

    def export(self, spec: ModelSpec, *_: object) -> dict[str, str]:
        raise RefusedError(f"{spec.cite('model_name')} is a plug-in, and only it knows how to save its model")
