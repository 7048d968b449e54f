"""What a checkpoint's configs and headers say of its quantisation. Needs no torch."""

from pathlib import Path
from typing import Any

from avlm.checkpoints.locate import Checkpoint, read_json
from avlm.checkpoints.safetensors_header import read_header
from avlm.errors import RefusedError

QUANTISATION = "quantization_config"
OTHER_METHOD = "so it is quantised in a way that avlm can't load. It loads BF16, and ModelOpt's FP8 and NVFP4"
_MODELOPT_FILE = "hf_quant_config.json"
_ALGORITHMS = ("FP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION", "None")  # the last if only the KV cache is quantised


def require_known_method(folder: Path) -> None:
    """Another method may store tensors of the same names and shapes, and mean something else by them."""
    config = read_json(path := folder / "config.json")
    for section in (config, config.get("text_config"), config.get("llm_config")):
        if declared := _as_dict(_as_dict(section).get(QUANTISATION)):
            method = str(declared.get("quant_method") or "modelopt")  # its older exports name none
            if not method.startswith("modelopt"):
                raise RefusedError(f"{path} has quant_method {method}, {OTHER_METHOD}")
            _require_known_algorithms(path, declared)
    _require_known_algorithms(path := folder / _MODELOPT_FILE, _as_dict(read_json(path).get("quantization")))


def _require_known_algorithms(path: Path, declared: dict[str, Any]) -> None:
    for entry in (declared, *_as_dict(declared.get("quantized_layers")).values()):
        if (algorithm := str(_as_dict(entry).get("quant_algo"))) not in _ALGORITHMS:
            raise RefusedError(f"{path} has quant_algo {algorithm}, {OTHER_METHOD}")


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
