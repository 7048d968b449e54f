"""Has Bridge build the model that a checkpoint describes, and wrap it in its adapter."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from megatron.bridge.peft.utils import create_peft
from megatron.bridge.utils.instantiate_utils import InstantiationException
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model

from avlm.checkpoints.megatron.index import Iteration
from avlm.config.parallelism import SIZE_KEYS, Split
from avlm.errors import RefusedError, describe
from avlm.families.omni.bridge import adjustments
from avlm.families.omni.bridge.weights import load_weights
from avlm.families.omni.megatron_files.adapter import adapter_kind


def build_model(base: Iteration, adapter: Iteration | None, split: Split, dtype: torch.dtype, projector: str) -> Any:
    """All ranks of a replica call this together. `projector` is the vision projector's activation."""
    overrides = dict(zip(SIZE_KEYS, (split.tp, split.ep, split.etp), strict=True))
    overrides |= adjustments.config_overrides(base, dtype)
    parallel_state.destroy_model_parallel()  # an earlier run's, in the same process
    with redirect_stdout(sys.stderr), torch.no_grad():
        with _following(base, split):
            (model,) = unwrap_model(adjustments.build_without_weights(base, overrides))
        load_weights(model, base)
        if adapter:
            with _following(adapter, split):
                options = adjustments.peft_options(adapter.section("peft")) | {"type": adapter_kind(adapter)}
                adjustments.add_adapter(model, create_peft(options))
            load_weights(model, adapter)
    adjustments.prepare_for_inference(model, projector)
    return model


@contextmanager
def _following(iteration: Iteration, split: Split) -> Iterator[None]:
    try:
        yield
    except (AssertionError, ImportError, InstantiationException, ValueError) as error:  # all ranks meet these alike
        raise RefusedError(
            f"Megatron can't build what {iteration.run_config_path} describes with TP {split.tp}, EP {split.ep} "
            f"and ETP {split.etp}: {describe(error)}"
        ) from None
