"""Tells the variables that `avlm shell` exported from those that its user typed, which alone beat a launch file.

The shell lists its own with a digest of each value, which may be a token. One whose value has changed since was typed.
"""

import hashlib
import os
from collections.abc import Mapping

from avlm.config.environment import variables

FROM_ITS_FILE, ITS_DEFAULTS = "AVLM_SHELL_FILE_VALUES", "AVLM_SHELL_DEFAULTS"


def listing(values: Mapping[str, str]) -> str:
    return " ".join(_entry(name, value) for name, value in values.items())


def unchanged(*listings: str) -> dict[str, str]:
    """The variables in those listings that still have the shell's value."""
    entries = {entry for name in listings for entry in variables.get(name, "").split()}
    names = sorted({entry.partition("=")[0] for entry in entries} & variables.keys())
    return {name: variables[name] for name in names if _entry(name, variables[name]) in entries}


def _entry(name: str, value: str) -> str:
    return f"{name}={hashlib.sha256(os.fsencode(value)).hexdigest()[:12]}"
