"""The table of loaders: the family that each `model_name` stands for."""

from importlib.metadata import entry_points

from avlm.config.keys import suggest
from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.families.family import Family
from avlm.families.omni.family import Omni
from avlm.families.stock.family import PlugIn, Stock

FAMILIES: tuple[Family, ...] = (Omni(), Stock())
ENTRY_POINT_GROUP = "avlm.loaders"


def find_family(spec: ModelSpec, in_this_python: bool = True) -> Family:
    """Also refuses the settings that it can't follow. Another Python may have plug-ins that this one lacks."""
    table = {name: family for family in FAMILIES for name in family.names}
    if (name := spec.weights.model_name) not in table:
        table |= {plug_in.name: PlugIn(plug_in) for plug_in in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in table:
        if in_this_python or suggest(name, table):
            raise RefusedError(f"{spec.cite('model_name')} is not a loader; use {', '.join(table)}")
        warn(f"{spec.cite('model_name')} is not a loader here, so the job's Python must have it as a plug-in")
    family = table.get(name) or PlugIn(None)
    family.require_supported(spec)
    return family
