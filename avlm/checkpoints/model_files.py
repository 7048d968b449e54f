"""Which files of a model's or an adapter's folder loading reads. Notes and results beside them are left out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from avlm.checkpoints.automodel import PEFT_CONFIG
from avlm.checkpoints.locate import ADAPTER_CONFIG, INDEX
from avlm.checkpoints.megatron.index import METADATA, RUN_CONFIG, Iteration

Reader = Literal["avlm or transformers", "remote code", "plug-in"]

_READ_BY_NAME = (
    "config.json", "config.*.json", "generation_config.json", INDEX, ADAPTER_CONFIG, PEFT_CONFIG,
    "*processor_config.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
    "*tokenizer_config.json", "tokenizer.json", "tokenizer.*.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "*.tiktoken", "*_tokenizer/*",
)  # fmt: skip
_NOTE = re.compile(r"(readme|notes?|todo)\b.*|.*(results|metrics|scores)\.(jsonl?|csv|txt)|.*\.(md|log|out|err|html)")


@dataclass(frozen=True)
class ModelFiles:
    """A model or an adapter on disk."""

    folders: tuple[Path, ...]  # of its configs, tokenizer, processor and template
    weights: tuple[Path, ...] = ()  # for a plug-in, every file in its folder
    iteration: Iteration | None = None
    reader: Reader = "avlm or transformers"

    def small_files(self) -> set[Path]:
        """All that is read beside the weights, as the folders are now."""
        files = self.matching(_READ_BY_NAME)
        if self.reader == "remote code":
            code = self.matching(["*.py"])
            text = b"".join(path.read_bytes() for path in code)
            # Code names the files that it reads. It names weights too, and those are not small.
            named = {path for path in self.matching(["*"]) if path.name.encode(errors="replace") in text}
            files |= code | {path for path in named if path.suffix not in (".safetensors", ".bin", ".pt", ".md")}
        return files | self.iteration_files()

    def weight_files(self) -> set[Path]:
        if self.iteration:
            chunked = {chunk.path for entry in self.iteration.weights.values() for chunk in entry.chunks}
            return chunked | {path for path in self.weights if path.is_file()}
        if self.reader == "plug-in":  # it may read anything, so only what is plainly for people is left out
            return {path for path in self.weights if path.is_file() and not _NOTE.fullmatch(path.name.lower())}
        return set(self.weights)

    def iteration_files(self) -> set[Path]:
        paths = [self.iteration.folder / name for name in (METADATA, RUN_CONFIG)] if self.iteration else []
        return {path for path in paths if path.is_file()}

    def matching(self, patterns: Iterable[str]) -> set[Path]:
        found = {path for pattern in patterns for folder in self.folders for path in folder.glob(pattern)}
        return {path for path in found if path.is_file()}
