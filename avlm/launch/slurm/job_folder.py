"""The files through which a submission, its job script and its nodes talk. They lie in the log folder."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from avlm.errors import ExitStatus
from avlm.runs.files import publish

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
    def code(self) -> Path:
        """Holds the job's own copy of avlm."""
        return self.path / "code"

    @property
    def libraries(self) -> Path:
        return self.path / "libraries.json"

    @property
    def refusal(self) -> Path:
        """Why the job was refused. Any node may leave it, and it makes the job's status 2."""
        return self.path / "refusal"

    @property
    def failure(self) -> Path:
        """Why the job ended early, if it wasn't refused."""
        return self.path / "failure"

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

    def ended(self) -> datetime | None:
        if not has_appeared(self.exit_status_file):
            return None
        return datetime.fromtimestamp(self.exit_status_file.stat().st_mtime, UTC)

    def leave_cause(self, status: ExitStatus, message: str) -> None:
        path = self.refusal if status == ExitStatus.REFUSED else self.failure
        if path.exists():  # later nodes only tell of the first one's end
            return
        with suppress(OSError), publish(path) as file:  # the log has it too
            file.write(message.encode(errors="replace"))

    def cause(self) -> str | None:
        """Why the job's last start ended early, if it could say."""
        for path in filter(has_appeared, (self.refusal, self.failure)):
            with suppress(OSError):  # a requeue removes it
                return path.read_text(encoding="utf-8", errors="replace").strip()
        return None


def has_appeared(path: Path) -> bool:
    """NFS remembers for a minute that a name was missing, but checks again when the folder is listed."""
    try:
        return path in path.parent.iterdir()
    except OSError:
        return False
