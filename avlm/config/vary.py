"""The keys that a sweep varies, each with its values: from `vary:` in a file, `--vary` or an argument."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from avlm.config.keys import as_key, explain_unknown
from avlm.config.layers import Override
from avlm.config.spec import KEYS
from avlm.errors import RefusedError

VARY = "vary"
Varied = dict[str, list[Override]]

# What a job's runs share. None of it changes an answer beyond its rounding.
_OF_THE_JOB = (
    "base_output_dir", "inference_name", "resume", "device", "ranks", "max_restarts", "decode_workers",
    "decode_timeout_seconds", "fsdp_sharding_strategy", "tensor_model_parallel_size", "expert_model_parallel_size",
    "expert_tensor_parallel_size", "allow_adapter_on_sft", "is_fsdp", "gpu_decoding",
)  # fmt: skip


def part_varied(given: Sequence[Override]) -> tuple[list[Override], Varied]:
    """The plain keys of one layer, and its varied ones."""
    plain = [layer for layer in given if as_key(layer.key) != VARY]
    varied: Varied = {}
    for _, content, source in (layer for layer in given if as_key(layer.key) == VARY):
        for typed, values in _entries(content, source):
            key = _variable_key(typed, source)
            varied.setdefault(key, []).extend(Override(key, value, source) for value in _values(key, values, source))
    return plain, varied


def _entries(content: object, source: str) -> Iterable[tuple[str, object]]:
    if content is None or isinstance(content, Mapping):
        return [(str(key), values) for key, values in (content or {}).items()]
    if isinstance(content, str) and "=" in content:
        key, _, value = content.partition("=")
        return [(key, value)]
    form = "KEY=VALUE" if source.startswith("--") else "a list of values under each key"
    raise RefusedError(f"vary (from {source}) takes {form}, not {content!r}")


def _variable_key(typed: str, source: str) -> str:
    key = as_key(typed)
    if key not in KEYS:
        raise RefusedError(f"vary names {typed} (from {source}), which is not a setting; {explain_unknown(typed)}")
    if key in _OF_THE_JOB:
        raise RefusedError(f"{key} can't vary (from {source}): it holds for the whole job, so set it once")
    return key


def _values(key: str, values: object, source: str) -> Iterator[object]:
    is_many = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    listed = list(values) if is_many else [values]  # type: ignore[call-overload]
    if values is None or not listed:
        raise RefusedError(f"vary gives {key} no value (from {source})")
    if key == "processor_kwargs" and isinstance(values, Mapping) and list in map(type, values.values()):
        form = "[{max_pixels: 50176}, {max_pixels: 200704}]"
        raise RefusedError(f"vary gives {key} a mapping of lists (from {source}); list whole mappings, as in {form}")
    for value in listed:
        word = "null" if value is None else str(value).strip().lower()
        if not word:
            raise RefusedError(f"vary gives {key} an empty value (from {source}); write none for the default")
        yield "none" if word in ("none", "null") else value
