"""How an attempt ended, in a form that passes between ranks and to their launcher."""

from typing import Self

from pydantic import BaseModel

from avlm.errors import ExitStatus, RefusedError, RunError, StoppedError
from avlm.runs.summary import Summary

_ERRORS = {error.status: error for error in (RunError, RefusedError, StoppedError)}


class Result(BaseModel):
    """An attempt's ending: its summary, or the status and message of its error."""

    summary: Summary | None = None
    status: ExitStatus = ExitStatus.DONE
    message: str = ""

    @classmethod
    def of_error(cls, error: RunError) -> Self:
        return cls(status=error.status, message=str(error))

    def unwrap(self) -> Summary:
        if self.summary is None:
            raise _ERRORS[self.status](self.message)
        return self.summary
