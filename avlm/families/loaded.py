"""What a loader gives the driver, and the steps that all loaders share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from avlm.config.parallelism import wants_split
from avlm.config.spec import ModelSpec
from avlm.console import warn
from avlm.engine.jobs import Engine
from avlm.engine.plain import PlainEngine
from avlm.engine.replica import Replica
from avlm.errors import RefusedError
from avlm.families.prompter import Prompter
from avlm.families.sources import ModelSources

# These options of a generation config change greedy answers, and only `generate` knows them.
_GENERATE_ONLY_OPTIONS = (
    "bad_words_ids", "begin_suppress_tokens", "dola_layers", "encoder_no_repeat_ngram_size",
    "exponential_decay_length_penalty", "force_words_ids", "forced_bos_token_id", "forced_eos_token_id", "max_time",
    "min_length", "min_new_tokens", "penalty_alpha", "sequence_bias", "suppress_tokens", "token_healing",
    "watermarking_config",
)  # fmt: skip
_GENERATE_ONLY_FACTORS = ("encoder_repetition_penalty", "guidance_scale")  # off at 1


@dataclass(frozen=True)
class Placement:
    """Where a rank's model goes: its device, its dtype and its replica."""

    device: torch.device
    dtype: torch.dtype
    replica: Replica = field(default_factory=Replica)
    ranks_on_device: int = 1

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def is_dry(self) -> bool:
        """Then a loader checks all that it would load, but reads no weights, and its engine is never started."""
        return self.device.type == "meta"


@dataclass(frozen=True)
class LoadedModel:
    """What a family's loader gives the driver."""

    prompter: Prompter
    start_engine: Callable[..., Engine]  # takes a LogitsObserver or nothing; allocates state and compiles kernels
    details: dict[str, str] = field(default_factory=dict)  # what was learnt from the checkpoint, to show and record
    follow: Callable[[], None] | None = None  # what a replica's other ranks run, if the model is split
    weight_bytes: int = 0
    working_bytes: Callable[[int], int] | None = None  # the least beside the weights, for a row of that many tokens
    # Gives the same tensors other values, which its engines take up at their next `answer`. After an error, none of
    # them may be used until it has succeeded. None if other weights need a load of their own.
    set_weights: Callable[[ModelSpec, ModelSources], "LoadedModel"] | None = None


Loader = Callable[[ModelSpec, ModelSources, Placement], LoadedModel]


def generate_only_option(model: Any) -> str | None:
    config = model.generation_config
    options = [option for option in _GENERATE_ONLY_OPTIONS if getattr(config, option, None)]
    options += [option for option in _GENERATE_ONLY_FACTORS if getattr(config, option, None) not in (None, 1)]
    return options[0] if options else None


def runs_plain(spec: ModelSpec, model: Any, obstacle: str | None) -> bool:
    """Whether to use the plain engine. Falling back to it is never silent."""
    if spec.execution.engine == "plain":
        return True
    if option := generate_only_option(model):
        obstacle = obstacle or f"its generation config sets {option}"
    if obstacle and (key := wants_split(spec.execution)):
        raise RefusedError(f"{spec.cite(key)} needs the fast engine, which can't run this model, as {obstacle}")
    if obstacle:
        warn(f"falling back to the plain engine, which is far slower: fast can't run this model exactly, as {obstacle}")
    return obstacle is not None


def bytes_of(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def on_plain_engine(model: Any, prompter: Prompter, details: dict[str, str]) -> LoadedModel:
    return LoadedModel(prompter, partial(PlainEngine, model), details, weight_bytes=bytes_of(model))
