"""Stops a run whose first clips all fail, since the cause then most likely lies in its settings or its nodes."""

from collections.abc import Callable, Sequence

from avlm.data.dataset import ClipRows
from avlm.errors import StoppedError
from avlm.runs.claims import WorkList

FIRST_CLIPS = 20


class FalseStart:
    """A resumed run begins with the clips that failed before, so it is never stopped."""

    def __init__(self, work: WorkList, groups: Sequence[ClipRows], count_failure: Callable[[], int]) -> None:
        """`count_failure` counts from 1 over all ranks."""
        clips = work.own_clips
        watched = clips[:FIRST_CLIPS] if len(clips) > FIRST_CLIPS and not work.is_resumed else []
        self._rows = {index for number in watched for index in groups[number].indices}
        self._count_failure = count_failure

    def note_failure(self, index: int, cause: str) -> None:
        if index in self._rows and self._count_failure() == len(self._rows):
            raise StoppedError(
                f"stopped, because every row of the first {FIRST_CLIPS} clips failed. The last cause: {cause}\n"
                "`avlm check` lists what would fail. To go on all the same, run again with --resume."
            )
