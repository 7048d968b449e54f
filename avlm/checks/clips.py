"""Opens every clip in worker processes, and builds every row's prompt on blank frames of its clip's outline."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from avlm.checks.findings import Findings
from avlm.config.spec import RunSpec
from avlm.data.dataset import ClipRows, Dataset
from avlm.data.rows import Row
from avlm.errors import RowError, describe
from avlm.families.prompter import Prompter
from avlm.media.clip import MediaOptions, Outline
from avlm.media.pool import DecodePool, map_clips
from avlm.media.reader import decode_outline, skim_outline
from avlm.progress import Progress


class Opened(NamedTuple):
    """A group of rows whose media could be opened."""

    rows: ClipRows
    outlines: tuple[Outline, ...]  # one for each medium


def open_clips(
    spec: RunSpec, options: MediaOptions, dataset: Dataset, groups: list[ClipRows], findings: Findings, decode: bool
) -> list[Opened]:
    """Those that open. The others go to `findings`."""
    opened, read = [], decode_outline if decode else skim_outline
    limits = spec.execution.decode_workers, spec.execution.decode_timeout_seconds

    def outlines_of(pool: DecodePool, group: ClipRows) -> tuple[Outline, ...]:
        return tuple(pool.call(read, medium.path, options.showing(medium)) for medium in group.media)

    for group, outlines in zip(groups, map_clips("opening", outlines_of, groups, *limits), strict=True):
        if isinstance(outlines, RowError):
            named = (medium.path for medium in group.media if str(outlines).startswith(f"{medium.path}: "))
            findings.add_rows(dataset, group.indices, str(outlines), next(named, group.path))
        else:
            opened.append(Opened(group, outlines))
    return opened


def count_prompt_tokens(prompter: Prompter, dataset: Dataset, clips: Sequence[Opened], findings: Findings) -> list[int]:
    """Each prompt's length. Clips of one shape share the media of the longest, as preparing it is the slow part."""
    alike: dict[object, list[Opened]] = {}
    for clip in clips:
        alike.setdefault(tuple(_shape(each, prompter.sampling_rate) for each in clip.outlines), []).append(clip)
    lengths: list[int] = []
    with Progress("prompting", len(clips), "clips") as progress:
        for group in alike.values():
            longest = max((clip.outlines for clip in group), key=lambda outlines: sum(o.samples for o in outlines))
            length_of = _measurer(prompter, longest)
            for rows, _ in group:
                failures: dict[str, list[int]] = {}
                for row in map(dataset.row, rows.indices):
                    if isinstance(result := length_of(row), str):
                        failures.setdefault(result, []).append(row.index)
                    else:
                        lengths.append(result)
                for cause, indices in failures.items():
                    findings.add_rows(dataset, indices, cause, rows.path)
                progress.advance()
    return lengths


def _shape(outline: Outline, sampling_rate: int | None) -> object:
    return outline.kind, len(outline.steady_indices), outline.size, math.ceil(outline.samples / (sampling_rate or 1))


def _measurer(prompter: Prompter, outlines: Sequence[Outline]) -> Callable[[Row], int | str]:
    """Gives a row's number of tokens on such a clip, or the reason why it has no prompt."""
    try:
        prompts = prompter.for_clips(*(outline.blank_clip() for outline in outlines))
    except Exception as error:
        cause = describe(error)
        return lambda _: cause
    known: dict[str, int | str] = {}  # eval sets ask the same of many clips

    def length_of(row: Row) -> int | str:
        if (asked := repr(row.messages(*"\0" * len(row.media)))) not in known:
            try:
                known[asked] = len(prompts.prompt(row).request.tokens)
            except Exception as error:
                known[asked] = describe(error)
        return known[asked]

    return length_of
