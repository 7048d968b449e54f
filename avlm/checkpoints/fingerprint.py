"""Fingerprints of checkpoint files, by content, so that a copy matches and an overwritten file doesn't."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, combinations, islice
from pathlib import Path

from avlm.checkpoints.megatron.index import Iteration
from avlm.checkpoints.model_files import ModelFiles
from avlm.checkpoints.safetensors_header import read_header
from avlm.errors import RefusedError

WHOLE_BYTES = 256 << 20  # weights beyond this, in however many files, are sampled
SAMPLE_BYTES = 16 << 10
SAMPLE_INTERVAL = 16 << 20
BLIND_SAMPLE_INTERVAL = 4 << 20  # in a file whose tensors we can't find
MAX_GUESSES = 20_000  # of which strays a run of format 1 saw
_SMALL_IN_FORMAT_1 = ("*.json", "*.jinja", "*.txt", "*.model", "*.py")

Spans = Mapping[Path, list[range]]


def fingerprint(model: ModelFiles) -> str:
    """Covers what loading reads: the weights, and the config, tokenizer, processor and template."""
    return _combine(_digests(model.small_files(), model.weight_files(), model.iteration).values())


def matches_format_1(model: ModelFiles, recorded: str) -> bool:
    """Whether a run of format 1 recorded this very model.

    Its fingerprint took in every small file, read or not. So this looks for the strays that lay there at the time, by
    leaving out the newest and then any few. It finds none if one of them has been changed or removed.
    """
    small = model.matching(_SMALL_IN_FORMAT_1) | model.iteration_files()
    digests = _digests(small, set(model.weights), model.iteration)
    strays = sorted(digests.keys() - model.small_files() - model.weight_files(), key=lambda path: -path.stat().st_mtime)
    counts = range(len(strays) + 1)
    guesses = chain((strays[:count] for count in counts), *(combinations(strays, count) for count in counts))
    kept = (digests.keys() - set(added) for added in islice(guesses, MAX_GUESSES))
    return any(_combine(digests[path] for path in paths) == recorded for paths in kept)


def _digests(small: set[Path], weight_files: set[Path], iteration: Iteration | None) -> dict[Path, bytes]:
    try:
        spans = {path: [range(path.stat().st_size)] for path in small}
        spans |= _megatron_spans(iteration) if iteration else {}
        spans |= _file_spans(weight_files - spans.keys())
        with ThreadPoolExecutor(16) as pool:
            return dict(zip(spans, pool.map(_digest, spans, spans.values()), strict=True))
    except OSError as error:
        raise RefusedError(f"can't read {error.filename}: {error.strerror}") from None


def _combine(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _file_spans(files: Iterable[Path]) -> Spans:
    sizes = {path: path.stat().st_size for path in files if path.is_file()}
    is_large = sum(sizes.values()) > WHOLE_BYTES
    spans = {}
    for path, size in sizes.items():
        if is_large and path.suffix == ".safetensors":
            tensors = sorted((entry.span for entry in read_header(path).values()), key=lambda span: span.start)
            header = range(tensors[0].start if tensors else size)
            spans[path] = [header, *_samples(tensors, SAMPLE_INTERVAL)]
        else:
            spans[path] = _samples([range(size)], BLIND_SAMPLE_INTERVAL) if size > WHOLE_BYTES else [range(size)]
    return spans


def _megatron_spans(iteration: Iteration) -> Spans:
    """The weights alone: the optimizer's state beside them is several times their size."""
    spans: dict[Path, list[range]] = {}
    for entry in iteration.weights.values():
        for chunk in entry.chunks:
            spans.setdefault(chunk.path, []).append(chunk.span)
    if sum(len(span) for chunks in spans.values() for span in chunks) <= WHOLE_BYTES:
        return spans
    return {path: _samples(chunks, SAMPLE_INTERVAL) for path, chunks in spans.items()}


def _samples(tensors: Iterable[range], interval: int) -> list[range]:
    """At least one of every tensor: training changes nearly all of a tensor, or none of it."""
    parts = (tensor[start : start + interval] for tensor in tensors for start in range(0, len(tensor), interval))
    return [part[max(0, len(part) - SAMPLE_BYTES) // 2 :][:SAMPLE_BYTES] for part in parts]


def _digest(path: Path, spans: list[range]) -> bytes:
    with path.open("rb", buffering=0) as file:
        digest = hashlib.sha256(str(os.fstat(file.fileno()).st_size).encode())
        for span in spans:
            for start in span[:: 1 << 20]:
                digest.update(os.pread(file.fileno(), min(1 << 20, span.stop - start), start))
    return digest.digest()
