"""Loaders by `model_name`. Each is imported only when it is chosen, since importing torch takes seconds."""

from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from avlm.config.settings import Settings
from avlm.errors import RefusedError

if TYPE_CHECKING:
    from avlm.inference.common.models.base import Loader

ENTRY_POINT_GROUP = "avlm.loaders"
BUILT_IN = ("nemotron_omni_hf", "hf_vlm")


def find_loader(settings: Settings) -> "Loader":
    name = settings.model_name
    if name in BUILT_IN:
        return import_module(f"{__name__}.{name}").load
    plug_ins = entry_points(group=ENTRY_POINT_GROUP)
    if name in plug_ins.names:
        return partial(import_module(f"{__name__}.hf_vlm").load_plug_in, plug_ins[name].load())
    if name == "nemotron_omni_mbridge":
        raise RefusedError(
            f"{settings.cite('model_name')}: this version can't read Megatron checkpoints; "
            "export one as an HF folder and use nemotron_omni_hf"
        )
    raise RefusedError(f"{settings.cite('model_name')} is not a loader; use {', '.join([*BUILT_IN, *plug_ins.names])}")
