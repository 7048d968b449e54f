"""What a checkpoint's configs and headers say of its quantisation. Needs no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from avlm.checkpoints.locate import Checkpoint, read_json
from avlm.checkpoints.safetensors_header import read_header
from avlm.errors import RefusedError

QUANTISATION = "quantization_config"
OTHER_METHOD = "so it is quantised in a way that avlm can't load. It loads BF16, and ModelOpt's FP8 and NVFP4"
_MODELOPT_FILE = "hf_quant_config.json"
_ALGORITHMS = ("FP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")


def require_known_method(folder: Path) -> None:
    """Another method may store tensors of the same names and shapes, and mean something else by them."""
    for path, declared in _declarations(folder):
        method = str(declared.get("quant_method") or "modelopt")  # its older exports name none
        if not method.startswith("modelopt"):
            raise RefusedError(f"{path} has quant_method {method}, {OTHER_METHOD}")
        if unknown := next((name for name in _algorithms(declared) if name not in _ALGORITHMS), None):
            raise RefusedError(f"{path} has quant_algo {unknown}, {OTHER_METHOD}")


def require_none_declared(folder: Path) -> None:
    """For weights of which none is quantised. A tool that doesn't know ModelOpt saves codes as BF16, without scales."""
    if paths := [str(path) for path, declared in _declarations(folder) if _algorithms(declared)]:
        raise RefusedError(
            f"the weights are declared quantised in {' and '.join(paths)}, but none is, so they may have been "
            f"converted without their scales. If they are right, remove any {QUANTISATION} and {_MODELOPT_FILE}"
        )


def _declarations(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    config = read_json(path := folder / "config.json")
    for section in (config, config.get("text_config"), config.get("llm_config")):
        yield path, _as_dict(_as_dict(section).get(QUANTISATION))
    own = read_json(path := folder / _MODELOPT_FILE)
    yield path, _as_dict(own.get("quantization", own))  # servers take it nested or flat


def _algorithms(declared: dict[str, Any]) -> list[str]:
    """Empty if only the KV cache is quantised."""
    entries = (declared, *_as_dict(declared.get("quantized_layers")).values())
    return [str(name).upper() for entry in entries if (name := _as_dict(entry).get("quant_algo"))]


def _as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def first_quantised(checkpoint: Checkpoint) -> str | None:
    """The name of a tensor that its safetensors files store in 8 bits or fewer."""
    for path in () if checkpoint.torch_save else checkpoint.weight_files:
        for name, entry in read_header(path).items():
            holds_codes = entry.dtype.startswith(("U", "I")) and name.endswith(("weight", "weight_packed"))
            if holds_codes or entry.dtype.startswith(("F8", "F6", "F4")):
                return name
    return None
