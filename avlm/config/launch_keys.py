"""Tells a launch file's mistaken keys from the variables that it exports on purpose."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from avlm.config.environment import SETTING_VARIABLES
from avlm.config.keys import key_for, suggest
from avlm.config.launch import FIELDS
from avlm.config.spec import KEYS
from avlm.console import warn
from avlm.errors import RefusedError

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_READ_BY_AVLM = (*FIELDS, *SETTING_VARIABLES, "INFERENCE_CONFIG")
_TYPO_LIKENESS = 0.85  # MODULEPATH and MODEL_PATH are 0.8 alike


def require_variable_name(key: str, where: str) -> None:
    """Also refuses a launch key in another case, or with dashes."""
    meant = None if key in FIELDS else suggest(key, FIELDS)
    if meant and meant.lower() == key.lower().replace("-", "_"):
        raise RefusedError(f"{where}: {key} is not a launch key; did you mean {meant}?")
    if not re.fullmatch(NAME, key):
        raise RefusedError(f"{where}: {key} can't be the name of an environment variable")


def find_mistaken_keys(keys: Iterable[str], where: str) -> list[str]:
    """What is wrong with those keys that can only have been meant for avlm. A doubtful one just gets a warning."""
    mistakes = []
    for key in keys:
        if key in _READ_BY_AVLM:
            continue
        meant = suggest(key, _READ_BY_AVLM) or _key_that_holds(key)
        if key.lower() in KEYS and key.upper() not in SETTING_VARIABLES:
            advice, is_certain = f"the setting {key.lower()} goes in the run's config", key.islower()
        elif meant:
            advice, is_certain = f"did you mean {meant}?", key.islower() or _is_typo(key.upper(), meant.upper())
        elif (setting := key_for(key)) in ("model_path", "adapter_path", "data_path"):
            # A job's own code may read CHECKPOINT, but with LORA_PATH passed over, the base model would be scored.
            advice, is_certain = f"did you mean {setting.upper()}?", key.islower() or setting == "adapter_path"
        else:
            continue
        if is_certain:
            mistakes.append(f"{where}: {key} is not a launch key; {advice}")
        else:  # upper case, as other programs' variables are
            warn(f"{where}: {key} is only exported to the job; {advice}", affects_scores=key.lower() in KEYS)
    return mistakes


def _key_that_holds(key: str) -> str | None:
    """As num_nodes holds `nodes`."""
    return next((known for known in FIELDS if re.search(rf"(^|_){key}s?($|_)", known, re.IGNORECASE)), None)


def _is_typo(key: str, meant: str) -> bool:
    """A longer name, such as UV_CACHE_DIR or SLURM_MEM_BIND, is another program's."""
    if key != meant and (key.endswith(meant) or key.startswith(f"{meant}_")):
        return False
    return SequenceMatcher(None, key, meant).ratio() >= _TYPO_LIKENESS
