"""The chat templates of a folder, wherever transformers may have put them."""

from pathlib import Path
from typing import NamedTuple

from avlm.checkpoints.locate import read_json
from avlm.errors import RefusedError
from avlm.text_files import open_text

_OWN_FILE = "chat_template.jinja"
_WITHIN = ("chat_template.json", "processor_config.json", "tokenizer_config.json")


class Template(NamedTuple):
    """A chat template and the file that holds it."""

    text: str
    path: Path


def templates_in(folder: Path) -> list[Template]:
    """The one that counts comes first."""
    found = []
    if (folder / _OWN_FILE).is_file():
        with open_text(folder / _OWN_FILE) as file:
            found.append(Template(file.read(), folder / _OWN_FILE))
    for path in (folder / name for name in _WITHIN):
        if stored := read_json(path).get("chat_template"):
            found.append(Template(_default_of(stored, path), path))
    return found


def adapters_template(adapter: Path, base_folders: list[Path]) -> Template | None:
    """None if the adapter has none of its own.

    Trainers save the base's tokenizer, whose template may be for text alone where the processor has another.
    """
    own = next(iter(templates_in(adapter)), None)
    base = next(filter(None, map(templates_in, base_folders)), [])
    known = [template.text for template in (*base, *filter(None, [own]))]
    for path in sorted(path for suffix in ("jinja", "jinja2", "j2") for path in adapter.glob(f"[!.]*.{suffix}")):
        with open_text(path) as file:
            text = file.read()
        if "messages" in text and text not in known:  # a template for anything else loops over none
            raise RefusedError(
                f"{path} is a chat template under an unknown name. Rename it to {_OWN_FILE} if the adapter was "
                "trained with it, and otherwise move it out of that folder"
            )
    return None if own is None or own.text in (template.text for template in base) else own


def _default_of(stored: object, path: Path) -> str:
    """Several templates are kept by name, in a list or a mapping."""
    if isinstance(stored, list):
        stored = {entry.get("name"): entry.get("template") for entry in stored if isinstance(entry, dict)}
    text = stored.get("default") if isinstance(stored, dict) else stored
    if not isinstance(text, str):
        raise RefusedError(f"{path}: chat_template should be a text, or hold one named default")
    return text
