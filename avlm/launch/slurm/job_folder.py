"""The files through which a submission, its job script and its nodes talk. They lie in the log folder."""

from dataclasses import dataclass
from pathlib import Path

# In the folder of one start of the job, since a requeue must not meet the last one's.
STOP = "stop"
PORT = "port"
AGREED_STATUS = "status"


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def launch_id(self) -> str:
        return self.path.name

    @property
    def script(self) -> Path:
        return self.path / "job.sh"

    @property
    def settings(self) -> Path:
        return self.path / "settings.json"

    @property
    def environment(self) -> Path:
        return self.path / "environment.json"

    @property
    def winner_link(self) -> Path:
        """Points at the id of the job that started first. Making a link is atomic on network file systems too."""
        return self.path / "winner"

    @property
    def exit_status_file(self) -> Path:
        return self.path / "exit_status"

    def winner(self) -> str | None:
        return str(self.winner_link.readlink()) if has_appeared(self.winner_link) else None

    def exit_status(self) -> int | None:
        text = self.exit_status_file.read_text().strip() if has_appeared(self.exit_status_file) else ""
        return int(text) if text.isdecimal() else None


def has_appeared(path: Path) -> bool:
    """NFS remembers for a minute that a name was missing, but checks again when the folder is listed."""
    try:
        return path in path.parent.iterdir()
    except OSError:
        return False
