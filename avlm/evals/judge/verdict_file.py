"""llm_judge_predictions.json as the input of a later stage, which may have no predictions beside it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from avlm.errors import RefusedError
from avlm.evals.judge.outdated import digest_of
from avlm.evals.judge.results import DETAILS, caveats_on, recorded_tally, results_file, summarise
from avlm.evals.judge.saved import read_entry, read_saved
from avlm.evals.judge.verdict import Failure, Judged, failure_without_asking
from avlm.evals.outputs import json_path, write_file, write_text
from avlm.evals.predictions import Predictions
from avlm.evals.record import Prediction, read_record
from avlm.runs.merge import PARTIAL_PREDICTIONS, PREDICTIONS
from avlm.runs.records import OPEN_ENDED, SUCCESS

_IN_A_RECORD = {"pred": "prediction", "gt": "ground_truth", "conversation": "conversations"}


class _Statistics(BaseModel, extra="allow"):
    total_entries: int
    successful_evaluations: int
    failed_evaluations: int


class _Content(BaseModel):
    statistics: _Statistics
    results: list[dict[str, Any]]
    metadata: dict[str, Any] = {}


@dataclass(frozen=True)
class VerdictFile:
    """A folder's verdicts, ours or the earlier tool's. They are on its predictions, as far as can be told."""

    folder: Path
    predictions: Predictions | None
    judged: list[Judged]  # fewer than were judged, if the file doesn't list them all
    results: dict[str, Any]  # the content of llm_judge_results.json
    digest: str

    @classmethod
    def read(cls, folder: Path) -> Self:
        has_predictions = any((folder / name).exists() for name in (PREDICTIONS, PARTIAL_PREDICTIONS))
        predictions = Predictions.read(folder) if has_predictions else None
        path = json_path(predictions, DETAILS) if predictions else folder / DETAILS
        content = _read(path)
        doubts = _check(content, path, predictions) if predictions else []
        if predictions and (saved := read_saved(predictions)).is_whole:
            judged, tally, caveats = saved.judged, summarise(saved.judged), caveats_on(predictions, saved.judged)
        else:
            judged = _listed(content)
            tally, caveats = _tally_alone(content, judged)
        results = results_file(tally, content.metadata, [*caveats, *doubts])
        return cls(folder, predictions, judged, results, digest_of(path))

    def path_of(self, name: str) -> Path:
        return json_path(self.predictions, name) if self.predictions else self.folder / name

    def write(self, name: str, text: str) -> Path:
        path = self.path_of(name)
        return write_text(self.predictions, path, text) if self.predictions else write_file(path, text)


def _read(path: Path) -> _Content:
    try:
        return _Content.model_validate(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        raise RefusedError(f"there are no verdicts: {path} doesn't exist; run `avlm judge` first") from None
    except OSError as error:
        raise RefusedError(f"can't read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise RefusedError(f"{path} is not a judge's file of verdicts; run `avlm judge` again") from None


def _check(content: _Content, path: Path, predictions: Predictions) -> list[str]:
    """Refuses verdicts on other predictions. Returns a caveat if the file says too little to tell."""
    refusal = RefusedError(f"the verdicts in {path} are not on today's {predictions.path.name}; run `avlm judge` again")
    if recorded := content.metadata.get("predictions"):
        if recorded.get("sha256") != predictions.digest:
            raise refusal
        return []
    rows = predictions.of_kind(OPEN_ENDED)
    fields = [name for name in ("id", "pred", "gt") if content.results and all(name in e for e in content.results)]

    def texts(row: Prediction) -> tuple[str, ...]:
        return tuple({"id": str(row.id), "pred": row.answer, "gt": row.truth}[name] for name in fields)

    listed = {texts(row) for row, _ in _listed(content)}
    if content.statistics.total_entries > len(rows) or not listed <= set(map(texts, rows)):
        raise refusal
    if content.statistics.total_entries and "pred" not in fields:
        return [f"{path.name} lists no answers, so nothing shows that it is on today's {predictions.path.name}"]
    return []


def _listed(content: _Content) -> list[Judged]:
    """The rows as the file's own entries give them."""
    judged = []
    for place, entry in enumerate(entry for entry in content.results if "score" in entry):
        record = {_IN_A_RECORD.get(name, name): value for name, value in entry.items()}
        # The clips aren't listed. As one clip, the rows get no interval in place of one that is too narrow.
        row = read_record(record | {"inference_status": SUCCESS, "video-sound": "unknown"}, place)
        result = read_entry(entry, bool(content.metadata.get("cut_off_replies_fail")))
        if isinstance(result, Failure) and {"pred", "gt"} <= entry.keys() and (known := failure_without_asking(row)):
            result = Failure(known.cause, result.message)
        judged.append(Judged(row, result))
    return judged


def _tally_alone(content: _Content, listed: list[Judged]) -> tuple[dict[str, Any], list[str]]:
    """The figures and their caveats, where the entries can't be paired with predictions."""
    recorded = recorded_tally(content.statistics.model_dump())
    if "warnings" in content.metadata:  # ours, which records every figure
        return recorded, content.metadata["warnings"]
    counted = summarise(listed)
    if not (unlisted := recorded["total_judged"] - len(listed)):
        return counted, []
    caveat = f"{unlisted:,} of {recorded['total_judged']:,} rows aren't listed with a score, so per_class lacks them"
    return recorded | {"per_class": counted["per_class"]}, [caveat]
