"""The files through which a submission, its job script and its nodes talk. They lie in the log folder."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from avlm.errors import ExitStatus
from avlm.runs.files import publish_text
from avlm.runs.nfs import has_appeared

# In the folder of one start of the job, since a requeue must not meet the last one's.
STOP = "stop"
PORT = "port"
AGREED_STATUS = "status"


class JobFolder:
    """The names of those files, and what they tell."""

    def __init__(self, path: Path) -> None:
        self.path, self.launch_id = path, path.name
        self.script = path / "job.sh"
        self.settings = path / "settings.json"
        self.environment = path / "environment.json"
        self.code = path / "code"  # holds the job's own copy of avlm
        self.libraries = path / "libraries.json"
        self.refusal = path / "refusal"  # why the job was refused. Any node may leave it, and it makes the status 2
        self.failure = path / "failure"  # why the job ended early, if it wasn't refused
        self.winner_link = path / "winner"  # to the id of the job that started first; linking is atomic on NFS too
        self.exit_status_file = path / "exit_status"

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
        with suppress(OSError):  # the log has it too
            publish_text(path, message)

    def cause(self) -> str | None:
        """Why the job's last start ended early, if it could say."""
        for path in filter(has_appeared, (self.refusal, self.failure)):
            with suppress(OSError):  # a requeue removes it
                return path.read_text(encoding="utf-8", errors="replace").strip()
        return None
