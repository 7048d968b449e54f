"""Whether the tokenizer that was saved beside an adapter is its base's."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from avlm.checkpoints.locate import read_json
from avlm.errors import RefusedError, list_names

MERGE_FIRST = (
    "Merge the adapter with PEFT, into a base whose embeddings are resized to fit, "
    "and give the result, saved with the adapter's tokenizer, as model_path"
)
_FILES = ("tokenizer.json", "vocab.json", "added_tokens.json", "tokenizer_config.json")
_accepted: WeakKeyDictionary[Any, set[tuple[str, bytes]]] = WeakKeyDictionary()  # the files that fit each tokenizer


def require_same_tokenizer(adapter: Path, tokenizer: Any, base_folders: list[Path]) -> None:
    """Compares tokens and not bytes, since each release of transformers saves the same tokenizer otherwise."""
    vocabulary = cache(tokenizer.get_vocab)
    # The comparison takes half a second, and every step of a training saves the same files.
    accepted = _accepted.setdefault(tokenizer, set())
    for path in (adapter / name for name in _FILES if (adapter / name).exists()):
        if (content := _digest(path)) in accepted:
            continue
        known = vocabulary()
        if changed := [token for token, number in _tokens(path).items() if known.get(token) != number]:
            raise RefusedError(
                f"{path} adds to the base's vocabulary, or renumbers it: {list_names(changed)}. {MERGE_FIRST}"
            )
        accepted.add(content)
    ours, theirs = adapter / "tokenizer.model", base_folders[0] / "tokenizer.model"
    if ours.is_file() and theirs.is_file() and ours.read_bytes() != theirs.read_bytes():
        raise RefusedError(f"{ours} is not the base's tokenizer. {MERGE_FIRST}")
    if (end := _end_token(adapter)) in (None, tokenizer.eos_token):
        return
    if vocabulary().get(end) not in _stop_ids(base_folders) + _stop_ids([adapter]):
        raise RefusedError(
            f"{adapter / 'tokenizer_config.json'} ends an answer with {end}, at which the base doesn't stop. "
            "Give its id as eos_token_id in a generation_config.json beside the adapter"
        )


def _digest(path: Path) -> tuple[str, bytes]:
    try:
        return path.name, hashlib.sha256(path.read_bytes()).digest()
    except OSError as error:
        raise RefusedError(f"can't read {path}: {error}") from None


def _tokens(path: Path) -> dict[Any, Any]:
    """The id of each token that the file names."""
    content = read_json(path)
    try:
        if path.name == "tokenizer_config.json":
            return {token["content"]: int(id_) for id_, token in (content.get("added_tokens_decoder") or {}).items()}
        if path.name != "tokenizer.json":
            return content
        vocabulary = content.get("model", {}).get("vocab") or {}
        if isinstance(vocabulary, list):  # Unigram keeps tokens and their scores, in the ids' order
            vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
        return vocabulary | {token["content"]: token["id"] for token in content.get("added_tokens") or ()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RefusedError(f"{path} is not a tokenizer's file: {error!r}") from None


def _end_token(folder: Path) -> Any:
    files = (read_json(folder / name) for name in ("tokenizer_config.json", "special_tokens_map.json"))
    token = next(filter(None, (content.get("eos_token") for content in files)), None)
    return token.get("content") if isinstance(token, dict) else token


def _stop_ids(folders: list[Path]) -> list[Any]:
    configs = (read_json(folder / name) for name in ("generation_config.json", "config.json") for folder in folders)
    return as_token_ids(next((each["eos_token_id"] for each in configs if each.get("eos_token_id") is not None), None))


def as_token_ids(value: Any) -> list[int]:
    """A config's `eos_token_id` may be one id, several or none."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
