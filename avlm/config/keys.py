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
    r"limit|max_samples|(max|num|n)_rows": "max_inference_samples",
    r"n|num_(return_sequences|generations|completions)": "samples",
    r"temp": "temperature",
    r"nucleus(_p)?": "top_p",
    r"(max_)?(think|thinking|thought|reasoning)_(tokens?_budget|budget(_tokens)?|tokens)|budget(_tokens)?": (
        "reasoning_budget"
    ),
    r"(\w+_)?grace(_period|_tokens)?": "reasoning_grace",
    r"(mm|image|video)_processor_kwargs|processor_(args|options)": "processor_kwargs",
    r"(run_)?name": "inference_name",
    r"(enable_)?thinking": "reasoning",
    r"(use_)?audio": "include_audio",
    r"scale_input": "audio_scale_input",
    r"precision|torch_dtype": "dtype",
    r"sweep|grid|matrix|var(y|ies|ied)": "vary",
    r"tp": "tensor_model_parallel_size",
    r"ep": "expert_model_parallel_size",
}
# Those that no one key stands for.
_ADVICE = {
    r"do_sample|greedy|sampling": "a temperature above 0 turns sampling on, and greedy is the default, so remove it",
    r"(min|typical)_p|top_[ah]|(epsilon|eta)_cutoff": "the only filters are top_k and top_p, so remove it",
    r"num_beams|(use_)?beam_\w+|best_of|length_penalty": "there is no beam search; for several answers, set samples",
    r"(presence|frequency)_penalty": "the only penalties are repetition_penalty and no_repeat_ngram_size",
    r"(top_|prompt_)?log_?probs|output_(scores|logits)|confidence": "choice_probs: true records each option's "
    "probability, and other tokens' are not recorded",
    r"(num|n)_samples": "did you mean max_inference_samples (rows to answer) or samples (answers to each row)?",
    r"(random|rng|sampling|sample)_seed": "did you mean seed (of sampling) or max_inference_samples_seed (of rows)?",
    r"(video_)?(min|max|total)_pixels|(longest|shortest)_edge|processor_kwargs\..*": "what the processor takes goes "
    "in one mapping, as in processor_kwargs: {max_pixels: 200704}",
    r"(sampling|generation)_(params|config|kwargs)|gen_kwargs|chat_template_kwargs|extra_body": "settings are flat, "
    "so give each as a key of its own, such as temperature or reasoning",
}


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
    return _look_up(word, _MEANT)


def _look_up(word: str, by_pattern: dict[str, str]) -> str | None:
    return next((found for pattern, found in by_pattern.items() if re.fullmatch(pattern, plain_key(word))), None)


def explain_unknown(key: str) -> str:
    if advice := _look_up(key, _ADVICE):
        return advice
    if meant := key_for(key) or suggest(key, KEYS, likeness=0.7):
        return f"did you mean {meant}?"
    return "remove it, or find the right one with `avlm settings`"


def plain_key(key: str) -> str:
    return re.sub(r"[-\s]", "_", key.strip().lower().lstrip("-"))
