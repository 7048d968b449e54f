"""Loaders by `model_name`. Each is imported only when it is chosen, since importing torch takes seconds."""

from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from avlm.config.settings import OMNI_LOADERS, Settings
from avlm.errors import RefusedError

if TYPE_CHECKING:
    from avlm.inference.common.models.base import Loader

ENTRY_POINT_GROUP = "avlm.loaders"
BUILT_IN = (*OMNI_LOADERS, "hf_vlm")


def find_loader(settings: Settings) -> "Loader":
    name = settings.model_name
    if settings.engine == "megatron":
        return import_module(f"{__name__}.megatron.loader").load
    if name in BUILT_IN:
        return import_module(f"{__name__}.{name}").load
    plug_ins = entry_points(group=ENTRY_POINT_GROUP)
    if name in plug_ins.names:
        return partial(import_module(f"{__name__}.hf_vlm").load_plug_in, plug_ins[name].load())
    raise RefusedError(f"{settings.cite('model_name')} is not a loader; use {', '.join([*BUILT_IN, *plug_ins.names])}")
