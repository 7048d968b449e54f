"""Run folders for tests, and the commands that read them."""

import json
import subprocess
import sys
from pathlib import Path

from avlm.processes import child_environment
from avlm.runs.info import Attempt, RunInfo
from avlm.runs.sweep import Cell, SweepInfo
from tests.support.inputs import write_rows

QUESTION = "Who won?\n(A) the server\n(B) the receiver\n(C) nobody\n(D) A let was called"


def old_record(number, prediction="(A) the server", truth="(A) the server", question=QUESTION, **fields):
    """With the earlier tool's keys only. Two rows share a clip."""
    return {
        "index": number, "id": f"q{number}", "class": "winner", "super_category": None, "fine_category": None,
        "evaluation_type": "mcq", "video-sound": f"{number // 2}.mp4", "start_time": None, "end_time": None,
        "ground_truth": truth, "prediction": prediction, "inference_status": "success",
        "conversations": [{"role": "user", "content": f"<video>\n<so_embedding>\n{question}"}],
        "reasoning_trace": prediction, "metadata": None, **fields,
    }  # fmt: skip


def record(number, *texts, **fields):
    return old_record(number, *texts, **{"finish_reason": "stop", "error": None, "frame_indices": [0, 9], **fields})


def failed_record(number, error="gone", **fields):
    return record(number, "", inference_status="failed", error=error, finish_reason=None, frame_indices=None, **fields)


def open_record(number, prediction, truth="A lob.", **fields):
    return record(number, prediction, truth, f"What happens in rally {number}?", evaluation_type="open_ended", **fields)


def skilled(right, rows=40, **fields):
    """Records of which the first so many are right, or those whose numbers are given."""
    right = range(right) if isinstance(right, int) else right
    return [record(number, "A" if number in right else "B", **fields) for number in range(rows)]


def at_step(number, **values):
    """A cell's varied values. Step 0 is the base model."""
    return {"adapter_path": f"/lora/step_{number}" if number else "none", **values}


def write_run(folder, records, name="predictions.jsonl", rows=None, info=None, **settings):
    """`info` has more of run_info.json. Without it, `rows` or settings there is none, as from the earlier tool."""
    folder.mkdir(parents=True, exist_ok=True)
    write_rows(folder / name, records)
    if rows or info or settings:
        attempts = [Attempt(outcome="finished", seconds={"load": 2.5, "answer": 10})] * 2
        sources = dict.fromkeys(settings, "my.yaml")
        about = {"rows": rows or len(records), "clips": 1, "dtype": "float32", "fingerprints": {}}
        RunInfo(**about | (info or {}), settings=settings, sources=sources, attempts=attempts).write(folder)
    return folder


def read_json(path):
    return json.loads(path.read_bytes(), parse_constant=_not_json)


def read_json_lines(path):
    return [json.loads(line, parse_constant=_not_json) for line in path.read_bytes().splitlines()]


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def start(*words, **variables):
    command = [sys.executable, "-m", "avlm", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=child_environment(**variables), **pipes)


def write_sweep(folder, cells, errors=None):
    """`cells` has each one's varied values and records, which are None if it never started, and perhaps settings."""
    listed = []
    for values, records, *more in cells:
        labels = {key: Path(value).stem for key, value in values.items()}
        name = ",".join(label if key.endswith("_path") else f"{key}={label}" for key, label in labels.items())
        name += "_2" if name in [cell.name for cell in listed] else ""
        listed.append(Cell(name=name, values=values, labels=labels, error=(errors or {}).get(name)))
        if records is not None:
            settings = {key: None if value == "none" else value for key, value in values.items()}
            write_run(folder / name, records, **{"inference_name": name, **settings, **(more[0] if more else {})})
    folder.mkdir(parents=True, exist_ok=True)
    SweepInfo(varied=list(cells[0][0]), cells=listed).write(folder)
    return folder
