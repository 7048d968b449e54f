"""sweep.json: the cells of a sweep, each of which is an ordinary run folder beside it."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from avlm.errors import RefusedError
from avlm.runs.files import publish_text
from avlm.runs.info import Attempt

SWEEP_INFO = "sweep.json"
SCORES_CSV = "scores.csv"
FORMAT_VERSION = 1


class Cell(BaseModel):
    """One run of a sweep."""

    name: Annotated[str, Field(pattern=r"^[^/.\x00][^/\x00]*$")]  # of its folder
    values: dict[str, str]  # by varied key; a path is absolute, and `none` is the base model
    labels: dict[str, str]  # the same, short enough for a table
    error: str | None = None  # why the last attempt gave it up
    load_crashes: int = 0  # attempts in which a rank died while loading its model, less those forgiven


class SweepInfo(BaseModel):
    """The content of sweep.json."""

    model_config = ConfigDict(extra="allow")

    format_version: int = FORMAT_VERSION
    varied: list[str]
    cells: list[Cell]
    attempts: list[Attempt] = []

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """None if the folder is no sweep's."""
        path = folder / SWEEP_INFO
        try:
            info = cls.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise RefusedError(f"can't read {path.resolve()}: {error.strerror}") from None
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise RefusedError(f"{path.resolve()} is damaged or from a newer avlm: {problem}") from None
        if info.format_version > FORMAT_VERSION:
            raise RefusedError(f"{path.resolve()} has format version {info.format_version}; it needs a newer avlm")
        return info

    def write(self, folder: Path) -> None:
        publish_text(folder / SWEEP_INFO, self.model_dump_json(indent=2) + "\n")
