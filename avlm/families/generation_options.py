"""The options of a generation config that change greedy answers, and that only `generate` knows. Needs no torch."""

from collections.abc import Mapping
from typing import Any

from avlm.checkpoints.locate import read_json
from avlm.families.sources import ModelSources

GENERATION_CONFIG = "generation_config.json"
_OPTIONS = (
    "bad_words_ids", "begin_suppress_tokens", "dola_layers", "encoder_no_repeat_ngram_size",
    "exponential_decay_length_penalty", "force_words_ids", "forced_bos_token_id", "forced_eos_token_id", "max_time",
    "min_length", "min_new_tokens", "penalty_alpha", "sequence_bias", "suppress_tokens", "token_healing",
    "watermarking_config",
)  # fmt: skip
_FACTORS = ("encoder_repetition_penalty", "guidance_scale")  # off at 1


def generate_only_option(config: Mapping[str, Any]) -> str | None:
    options = [option for option in _OPTIONS if config.get(option)]
    options += [option for option in _FACTORS if config.get(option) not in (None, 1)]
    return options[0] if options else None


def needs_generate(sources: ModelSources) -> bool:
    """Whether the run's generation config has such an option, as far as its files tell."""
    adapter = None if sources.extras.are_left_out else sources.extras.folder
    folder = adapter if adapter and (adapter / GENERATION_CONFIG).exists() else sources.folder_with(GENERATION_CONFIG)
    return generate_only_option(read_json(folder / GENERATION_CONFIG)) is not None
