"""Opens every clip in worker processes, and builds every row's prompt on blank frames of its clip's outline."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from avlm.checks.findings import Findings
from avlm.config.spec import RunSpec
from avlm.data.dataset import ClipRows, Dataset
from avlm.data.turns import Turn
from avlm.errors import RowError, describe
from avlm.families.prompter import Prompter
from avlm.media.clip import MediaOptions, Outline
from avlm.media.pool import MAX_WORKERS, DecodePool
from avlm.media.reader import decode_outline, skim_outline
from avlm.processes import usable_cores
from avlm.progress import Progress


class Opened(NamedTuple):
    rows: ClipRows
    outline: Outline | None  # None for a row without a clip


def open_clips(
    spec: RunSpec,
    options: MediaOptions,
    dataset: Dataset,
    groups: Sequence[ClipRows],
    findings: Findings,
    decode: bool,
) -> list[Opened]:
    """Those that open. The others go to `findings`."""
    workers = max(1, min(spec.execution.decode_workers or min(usable_cores(), MAX_WORKERS), len(groups)))
    pool = DecodePool(workers, spec.execution.decode_timeout_seconds)

    def outline_of(group: ClipRows) -> Outline | RowError | None:
        try:
            return pool.call(decode_outline if decode else skim_outline, group.path, options) if group.path else None
        except RowError as error:
            return error

    opened, threads = [], ThreadPoolExecutor(workers)
    with closing(pool), Progress("opening", len(groups), "clips") as progress:
        try:
            for group, result in zip(groups, threads.map(outline_of, groups), strict=True):
                if isinstance(result, RowError):
                    findings.add_rows(dataset, group.indices, str(result), group.path)
                else:
                    opened.append(Opened(group, result))
                progress.advance()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    return opened


def count_prompt_tokens(prompter: Prompter, dataset: Dataset, clips: Sequence[Opened], findings: Findings) -> list[int]:
    """Each prompt's length. Clips of one shape share the media of the longest, as preparing it is the slow part."""
    alike: dict[object, list[Opened]] = {}
    for clip in clips:
        alike.setdefault(_shape(clip.outline, prompter.sampling_rate), []).append(clip)
    lengths: list[int] = []
    with Progress("prompting", len(clips), "clips") as progress:
        for group in alike.values():
            longest = max((clip.outline for clip in group if clip.outline), key=lambda o: o.samples, default=None)
            for rows, results in zip(group, _lengths(prompter, dataset, group, longest), strict=True):
                failures: dict[str, list[int]] = {}
                for index, result in zip(rows.rows.indices, results, strict=True):
                    if isinstance(result, str):
                        failures.setdefault(result, []).append(index)
                    else:
                        lengths.append(result)
                for cause, indices in failures.items():
                    findings.add_rows(dataset, indices, cause, rows.rows.path)
                progress.advance()
    return lengths


def _shape(outline: Outline | None, sampling_rate: int | None) -> object:
    return outline and (len(outline.steady_indices), outline.size, math.ceil(outline.samples / (sampling_rate or 1)))


def _lengths(
    prompter: Prompter, dataset: Dataset, clips: Sequence[Opened], outline: Outline | None
) -> Iterable[Sequence[int | str]]:
    """For each clip, each row's number of tokens or the reason why it has no prompt."""
    try:
        prompts = prompter.for_clip(outline.blank_clip() if outline else None)
    except Exception as error:
        yield from ([describe(error)] * len(clip.rows.indices) for clip in clips)
        return
    known: dict[tuple[Turn, ...], int | str] = {}  # eval sets ask the same of many clips
    for clip in clips:
        rows = [dataset.row(index) for index in clip.rows.indices]
        for row in (row for row in rows if row.turns not in known):
            try:
                known[row.turns] = len(prompts.prompt(row).request.tokens)
            except Exception as error:
                known[row.turns] = describe(error)
        yield [known[row.turns] for row in rows]
