"""The adapters of a made-up training run on the tiny model."""

from functools import cache

import torch

from tests.checkpoints.helpers import IN_PROJ, edit_tensors, low_rank, save_adapter
from tests.support import tiny_omni


@cache
def _shapes():
    return {name: tensor.shape for name, tensor in tiny_omni.make_model().state_dict().items()}


def save_steps(folder, numbers, touch=None):
    """`touch` says for each what it trains: in_proj, projector, A_log, or a tensor that is nowhere."""
    mixer, steps = "language_model.model.layers.0.mixer", []
    for number, kind in zip(numbers, touch or ["in_proj"] * len(numbers), strict=True):
        module = {"in_proj": IN_PROJ, "projector": "mlp1.3"}.get(kind, IN_PROJ.replace("in_proj", "out_proj"))
        name = "multi_modal_projector.linear_2" if kind == "projector" else f"{mixer}.{module.rpartition('.')[2]}"
        factors = [4 * factor for factor in low_rank(_shapes()[f"{name}.weight"], seed=number)]
        steps.append(save_adapter(folder / f"epoch_0_step_{number}", {module: factors}))
        if kind in ("A_log", "nowhere"):
            whole = {f"base_model.model.{mixer}.{kind}": torch.full(_shapes()[f"{mixer}.A_log"], -2.0)}
            edit_tensors(steps[-1] / "adapter_model.safetensors", lambda tensors, whole=whole: tensors.update(whole))
    return steps
