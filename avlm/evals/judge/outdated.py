"""Keeps a summary page from outliving the verdicts that it describes. The page holds their digest."""

import hashlib
import json
from pathlib import Path

from avlm.console import say
from avlm.runs.files import writing_to
from avlm.runs.folder import set_aside


def digest_of(verdicts: Path) -> str:
    """Equal for two judgings that found the same, whenever and however fast they ran."""
    content = json.loads(verdicts.read_bytes())
    about = [content.get("metadata", {}).get(key) for key in ("model_used", "prompt", "predictions")]
    return hashlib.sha256(json.dumps([content["statistics"], content["results"], about]).encode()).hexdigest()


def retire_outdated_page(folder: Path, page: Path, digest: str) -> None:
    if page.exists() and digest.encode() not in page.read_bytes():
        with writing_to(folder / "previous"):
            say(f"{page.name} may be of other verdicts, so it was moved to {set_aside(folder, [page])}")
