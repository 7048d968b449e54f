"""Loading through transformers' `from_pretrained`, as strictly as through our own reader."""

import atexit
import os
import re
import shutil
import tempfile
from functools import cache
from typing import Any

from transformers import dynamic_module_utils
from transformers.utils import logging

from avlm.checkpoints.fill import require_exact_fit
from avlm.checkpoints.locate import read_json
from avlm.checkpoints.quantisation_config import first_quantised
from avlm.config.environment import variables
from avlm.config.spec import ModelSpec
from avlm.console import console
from avlm.errors import RefusedError
from avlm.families.loaded import Placement
from avlm.families.sources import ModelSources


def load_pretrained(
    model_class: Any,
    config: Any,
    spec: ModelSpec,
    sources: ModelSources,
    placement: Placement,
    harmless: re.Pattern[str] | None = None,
) -> Any:
    """`harmless` matches tensors that may be absent or left over."""
    if not sources.checkpoint.is_consolidated:
        raise RefusedError(f"{spec.cite('model_path')} is not consolidated; run its model/consolidate.sh first")
    # This also refuses a damaged file, which transformers' error wouldn't name.
    if name := first_quantised(sources.checkpoint):  # transformers may take the codes for plain numbers
        raise RefusedError(
            f"{spec.cite('model_path')} stores {name} quantised. Give the BF16 checkpoint: only Nemotron Omni is "
            "loaded quantised, and only without trust_remote_code"
        )
    if console.quiet or not console.is_terminal:
        logging.disable_progress_bar()
    model, report = model_class.from_pretrained(
        sources.checkpoint.folder,
        config=config,
        dtype=placement.dtype,
        device_map=placement.device,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are reported, and refused below by name
        use_kernels=False,  # or a GPU load fetches code from the Hub, and fails on an offline node
    )
    if report["mismatched_keys"]:
        name, stored, needed = min(report["mismatched_keys"])
        raise RefusedError(f"{name} has the shape {list(stored)}, but the model's config needs {list(needed)}")
    strays, unfilled = (
        sorted(name for name in report[kind] if not (harmless and harmless.search(name)))
        for kind in ("unexpected_keys", "missing_keys")
    )
    require_exact_fit(strays, unfilled)
    return off_the_files(model).eval()


def off_the_files(model: Any) -> Any:
    """On the CPU, transformers leaves weights mapped to their files, where a later write would change them."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.device.type == "cpu":
            tensor.data = tensor.data.clone()
    return model


@cache
def use_own_code_cache() -> None:
    """transformers copies a model's code into a cache without a lock, so one rank could import another's half copy."""
    if parent := variables.get("HF_MODULES_CACHE") or None:
        os.makedirs(parent, exist_ok=True)  # noqa: PTH103
    dynamic_module_utils.HF_MODULES_CACHE = folder = tempfile.mkdtemp(prefix="avlm-code-", dir=parent)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)


def remote_class(sources: ModelSources, *auto_names: str) -> Any:
    """The class that hf_model_path's `auto_map`, or else the checkpoint's, gives for the first of these names."""
    use_own_code_cache()
    folder = sources.fallback or sources.checkpoint.folder
    files = ("config.json", "processor_config.json", "preprocessor_config.json")
    references = {name: where for file in files for name, where in read_json(folder / file).get("auto_map", {}).items()}
    reference = next((references[name] for name in auto_names if name in references), None)
    if reference is None:
        return None
    try:
        return dynamic_module_utils.get_class_from_dynamic_module(reference, str(folder))
    except (OSError, ImportError) as error:
        raise RefusedError(
            f"trust_remote_code is set, but {reference} can't be imported from {folder}: {error}"
        ) from None
