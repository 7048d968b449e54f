"""Keys as people type them, and what an unknown one was likely meant to be."""

import difflib
import re
from collections.abc import Iterable

from avlm.config.spec import KEYS

# Other tools' words, which no likeness of spelling would find.
_MEANT = {
    r"(lora|peft|adapter)(_\w+)?": "adapter_path",
    r"(base_|pretrained_)?(model|checkpoint|ckpt|weights)(_path|_dir|_id|_name_or_path)?": "model_path",
    r"(data|dataset|input|eval|test)(_file|_path|_jsonl|_data)?": "data_path",
    r"(video|media|clip)s?_(dir|folder|path)": "video_root",
    r"(column|col|field|header)s?(_(map|mapping|names))?|rename": "columns",
    r"(output|out|results)(_dir|_path)?": "base_output_dir",
    r"(\w+_)?fps|frame_rate": "video_fps",
    r"(max|num|n)_?(num_)?frames": "max_video_frames",
    r"max_(tokens|length)": "max_new_tokens",
    r"limit|(max|num|n)_(samples|rows)": "max_inference_samples",
    r"seed": "max_inference_samples_seed",
    r"(run_)?name": "inference_name",
    r"(enable_)?thinking": "reasoning",
    r"(use_)?audio": "include_audio",
    r"scale_input": "audio_scale_input",
    r"precision|torch_dtype": "dtype",
    r"sweep|grid|matrix|var(y|ies|ied)": "vary",
    r"tp": "tensor_model_parallel_size",
    r"ep": "expert_model_parallel_size",
}
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "do_sample", "num_beams")


def as_key(typed: str) -> str:
    """A known key whatever its case and hyphens. An unknown one stays as it was typed."""
    key = plain_key(typed)
    return key if key in (*KEYS, "vary") else typed


def suggest(key: str, known: Iterable[str], likeness: float = 0.8) -> str | None:
    """The known key that `key` nearly is."""
    by_spelling = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(plain_key(key), by_spelling, n=1, cutoff=likeness)
    return by_spelling[matches[0]] if matches else None


def key_for(word: str) -> str | None:
    """Our key for another tool's word."""
    return next((meant for pattern, meant in _MEANT.items() if re.fullmatch(pattern, plain_key(word))), None)


def explain_unknown(key: str) -> str:
    if plain_key(key) in _SAMPLING:
        return "decoding is always greedy, so remove it"
    if meant := key_for(key) or suggest(key, KEYS, likeness=0.7):
        return f"did you mean {meant}?"
    return "remove it, or find the right one with `avlm settings`"


def plain_key(key: str) -> str:
    return re.sub(r"[-\s]", "_", key.strip().lower().lstrip("-"))
