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
from avlm.inference.common.models.megatron.weights import load_weights

# VLMLoRA differs from LoRA only in what it freezes.
_ADAPTER_TYPES = {"LoRA": "lora", "VLMLoRA": "lora", "CanonicalLoRA": "canonical_lora", "DoRA": "dora"}


def build_model(base: Iteration, adapter: Iteration | None, split: Split, dtype: torch.dtype, projector: str) -> Any:
    """All ranks of a replica call this together. `projector` is the vision projector's activation."""
    peft = _peft_of(adapter, split) if adapter else None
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
        if adapter and peft:
            peft([model], training=False)
            load_weights(model, adapter)
    adjustments.prepare_for_inference(model, projector)
    return model


def _peft_of(adapter: Iteration, split: Split) -> Any:
    path, saved = adapter.folder / RUN_CONFIG, adapter.section("peft")
    kind = _ADAPTER_TYPES.get(str(saved.get("_target_")).rpartition(".")[2])
    if kind is None:
        raise RefusedError(f"{path}: the adapter is a {saved.get('_target_')}, not a {', '.join(_ADAPTER_TYPES)}")
    for key in ("alpha", "dim"):  # Bridge would take its default
        if not isinstance(saved.get(key), int | float) or saved[key] <= 0:
            raise RefusedError(f"{path} lacks a positive number for peft.{key}, so the adapter's scale is unknown")
    if kind == "dora" and split.tp != (trained := adapter.section("model").get("tensor_model_parallel_size")):
        raise RefusedError(
            f"Bridge's DoRA takes norms over each rank's share of a weight, so the adapter in {adapter.folder} needs "
            f"the tensor_model_parallel_size that it was trained with, {trained}, and not {split.tp}"
        )
    return create_peft(saved | adjustments.peft_overrides(saved) | {"type": kind})
