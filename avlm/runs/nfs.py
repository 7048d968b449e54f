"""Seeing at once what another node has written."""

from pathlib import Path


def has_appeared(path: Path) -> bool:
    """NFS remembers for a minute that a name was missing, but checks again when the folder is listed."""
    try:
        return path in path.parent.iterdir()
    except OSError:
        return False
