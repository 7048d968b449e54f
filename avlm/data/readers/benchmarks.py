"""Video-MME and MVBench as they are distributed: where their clips lie, and which columns are their groups."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from avlm.config.parts import Data
from avlm.data.readers.record import Record
from avlm.data.written import CONVERSATION_KEYS
from avlm.errors import RefusedError

_VIDEO_MME_GROUPS = {"class": "duration", "super_category": "domain", "fine_category": "sub_category"}
_VIDEO_MME_COLUMNS = {"videoID", "question", "options", *_VIDEO_MME_GROUPS.values()}
_VIDEO_MME_PLACES = [
    f"{folder}{{}}{suffix}" for folder in ("data/", "../data/", "") for suffix in (".mp4", ".MP4", ".mkv")
]

_MVBENCH_TASKS = {
    "star/Charades_v1_480": "action_sequence action_prediction object_interaction",
    "clevrer/video_validation": "object_existence moving_direction moving_count moving_attribute "
    "counterfactual_inference",
    "perception/videos": "object_shuffle action_count state_change character_order",
    "ssv2_video": "action_antonym",
    "Moments_in_Time_Raw/videos": "fine_grained_action",
    "FunQA_test/test": "unexpected_action",
    "sta/sta_video": "action_localization",
    "scene_qa/video": "scene_transition",
    "nturgbd": "fine_grained_pose",
    "vlnqa": "egocentric_navigation",
    "tvqa/frames_fps3_hq": "episodic_reasoning",
}
_FOLDER_OF = {task: folder for folder, tasks in _MVBENCH_TASKS.items() for task in tasks.split()}
_WITH_STRETCHES = (
    "action_sequence",
    "action_prediction",
    "object_interaction",
    "action_localization",
    "episodic_reasoning",
)
_MVBENCH_COLUMNS = {"video", "question", "candidates", "answer"}
_MVBENCH_PLACES = ("video", "../video", ".")  # from the data set's folder, from json/, and from video/


def as_video_mme(records: Iterable[Record], data: Data) -> Iterator[Record]:
    """The records of any other file pass as they are."""

    @cache
    def clip(name: str) -> str:
        places = [place.format(name) for place in _VIDEO_MME_PLACES]
        return next((place for place in places if os.path.exists(data.video_root / place)), places[0])  # noqa: PTH110

    for record in records:
        fields = record.fields
        if "videoID" in fields and fields.keys() >= _VIDEO_MME_COLUMNS and not _has_own_clip(fields):
            groups = {label: fields[column] for label, column in _VIDEO_MME_GROUPS.items()}
            answer = {"answer": _with_its_text(fields["answer"], fields["options"])} if "answer" in fields else {}
            record = record.asked_as(groups | fields | answer | {"video": clip(str(fields["videoID"]))})
        yield record


def _with_its_text(answer: Any, options: Any) -> Any:
    """Video-MME's answer is always a letter, even where an option's text is one too."""
    listed = options if isinstance(options, list) else []
    return next((option for option in listed if str(option).startswith(f"{answer}. ")), answer)


def _has_own_clip(fields: dict[str, Any]) -> bool:
    return any(fields.get(key) for key in ("video", *CONVERSATION_KEYS))


def folders_beside(data: Data) -> list[Path]:
    """Where a benchmark's clips may lie outside `video_root`, for a container to mount."""
    name = "data" if data.data_path.suffix == ".parquet" else "video" if data.data_path.stem in _FOLDER_OF else None
    return [data.video_root.parent / name] if name else []


def mvbench_files(path: Path) -> list[Path]:
    """Given one task's file, the json folder, or the folder above it. None for any other path."""
    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        return [path] if path.suffix == ".json" and path.stem in _FOLDER_OF else []
    files = sorted(file for file in (*path.glob("*.json"), *path.glob("json/*.json")) if not file.name.startswith("."))
    tasks = [file for file in files if file.stem in _FOLDER_OF]
    if tasks and (others := [file for file in files if file not in tasks and file.parent == tasks[0].parent]):
        raise RefusedError(f"{others[0]} is none of MVBench's tasks, and would be left out; move it from the folder")
    return tasks


def as_mvbench(records: Iterable[Record], task: str, data: Data) -> Iterator[Record]:
    folder = _task_folder(task, data)
    for record in records:
        if not record.fields.keys() >= _MVBENCH_COLUMNS or record.fields.keys() & CONVERSATION_KEYS:
            yield record
            continue
        fields = {"class": task} | record.fields
        record = Record.of(record.line, fields, record.problem)
        fields["video"] = os.path.join(folder, str(fields["video"]))  # noqa: PTH118
        if task in _WITH_STRETCHES and data.trim is not False:
            fields |= {f"video_{edge}": fields.pop(edge) for edge in ("start", "end") if edge in fields}
        if task == "episodic_reasoning":
            fields["sample_fps"] = fields.pop("fps", 3)  # its `fps` is not a rate at which to show the frames
        fields["answer"] = _with_its_letter(fields["answer"], fields["candidates"])
        yield record.asked_as(fields)


def _task_folder(task: str, data: Data) -> str:
    """If `video_root` has none of MVBench's folders, it is taken for one task's own."""
    for place in (*_MVBENCH_PLACES, f"{data.data_path.name}/video"):
        if any(os.path.isdir(data.video_root / place / folder) for folder in _MVBENCH_TASKS):  # noqa: PTH112
            return str(Path(place, _FOLDER_OF[task]))
    return ""


def _with_its_letter(answer: Any, candidates: Any) -> Any:
    """MVBench's answer is always a candidate's text, even where that is a number or a letter."""
    if isinstance(candidates, list) and answer in candidates[:26] and isinstance(answer, str | int):
        return f"({chr(ord('A') + candidates.index(answer))}) {answer}"
    return answer
