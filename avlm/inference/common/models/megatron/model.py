"""Has Bridge build the model that a checkpoint describes, and wrap it in its adapter."""

import sys
from contextlib import redirect_stdout
from typing import Any

import torch
from megatron.bridge.peft.utils import create_peft
from megatron.bridge.training.model_load_save import load_megatron_model
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model

from avlm.checkpoints.megatron.index import RUN_CONFIG, Iteration
from avlm.config.parallelism import SIZE_KEYS, Split
from avlm.errors import RefusedError, describe
from avlm.inference.common.models.megatron import adjustments
from avlm.inference.common.models.megatron.adapter import adapter_kind
from avlm.inference.common.models.megatron.weights import load_weights


def build_model(base: Iteration, adapter: Iteration | None, split: Split, dtype: torch.dtype, projector: str) -> Any:
    """All ranks of a replica call this together. `projector` is the vision projector's activation."""
    overrides = dict(zip(SIZE_KEYS, (split.tp, split.ep, split.etp), strict=True))
    overrides |= adjustments.config_overrides(base, dtype)
    parallel_state.destroy_model_parallel()  # an earlier run's, in the same process
    with redirect_stdout(sys.stderr), torch.no_grad():
        try:
            with adjustments.building_only():
                (model,) = unwrap_model(load_megatron_model(str(base.folder), mp_overrides=overrides))
        except adjustments.CONFIG_ERRORS as error:
            raise RefusedError(
                f"Megatron can't build the model of {base.folder / RUN_CONFIG} with TP {split.tp}, EP {split.ep} and "
                f"ETP {split.etp}: {describe(error)}"
            ) from None
        load_weights(model, base)
        if adapter:
            saved = adapter.section("peft")
            peft = create_peft(saved | adjustments.peft_overrides(saved) | {"type": adapter_kind(adapter)})
            peft([model], training=False)
            load_weights(model, adapter)
    adjustments.prepare_for_inference(model, projector)
    return model
