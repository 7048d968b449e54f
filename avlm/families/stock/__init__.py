"""Any video model that transformers or a plug-in loads. This module needs no torch."""

from importlib.metadata import entry_points
from typing import Any

from avlm.config.spec import ModelSpec, RunSpec
from avlm.console import warn
from avlm.families.family import Family
from avlm.families.sources import ModelSources, find_foreign_sources

ENTRY_POINT_GROUP = "avlm.loaders"


def import_plug_in(spec: ModelSpec) -> Any:
    return entry_points(group=ENTRY_POINT_GROUP)[spec.weights.model_name].load()


class _PlugIn(Family):
    def inspect(self, spec: ModelSpec) -> ModelSources:
        return find_foreign_sources(spec, spec.run_dir if isinstance(spec, RunSpec) else None)

    def load_dry(self, spec: ModelSpec, *_: object) -> None:
        import_plug_in(spec)
        warn(f"{spec.cite('model_name')} is a plug-in, so its tensors and prompts can't be checked without loading")


STOCK = Family(("hf_vlm",), loader=f"{__name__}.loader", exporter=f"{__name__}.loader", abilities=("processor kwargs",))
PLUG_IN = _PlugIn((), loader=STOCK.loader, exporter=None, abilities=STOCK.abilities)  # its names are the entry points'
