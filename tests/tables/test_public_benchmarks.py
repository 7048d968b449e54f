"""Video-MME and MVBench, on small made-up files of their form."""

import json
import os

import pytest

from avlm.data.readers.benchmarks import folders_beside
from avlm.errors import RefusedError
from tests.support.inputs import hf_row, make_spec
from tests.tables.files import asked, fingerprint, load, write_parquet


@pytest.mark.parametrize("name", ["test.parquet", "videomme/test.parquet"])
def test_video_mme(tmp_path, name):
    shared = {"video_id": "001", "duration": "long", "domain": "Sports", "sub_category": "Tennis", "url": "https://x"}
    shared |= {"task_type": "OCR", "question": "Which sign?", "options": ["A. B", "B. Exit."], "answer": "B"}
    path = write_parquet(tmp_path / name, [{"videoID": clip, "question_id": f"{clip}-1"} | shared for clip in "xyz"])
    before = fingerprint(path)
    (tmp_path / "data").mkdir()
    for clip in (clips := [tmp_path / "data" / name for name in ("x.mp4", "y.MP4", "z.mkv")]):
        clip.touch()
    rows = load(path)
    assert asked(rows) == [("Which sign?\n(A) B\n(B) Exit.", "(B) Exit.", "mcq", None, None)] * 3
    assert [os.path.normpath(row.media[0].path) for row in rows] == list(map(str, clips))
    labels = [rows[0].fields[key] for key in ("id", "class", "super_category", "fine_category")]
    assert (labels, rows[0].columns["task_type"]) == (["x-1", "long", "Sports", "Tennis"], "OCR")
    assert fingerprint(path) == before
    assert rows[0].columns == {"videoID": "x", "question_id": "x-1"} | shared


@pytest.fixture
def mvbench(tmp_path):
    tasks = {
        "action_sequence": {"video": "a.mp4", "candidates": ["Sit.", "Go."], "answer": "Go.", "start": 1.5, "end": 7},
        "episodic_reasoning": {"video": "e", "candidates": ["B", "A"], "answer": "A", "start": 2, "end": 4, "fps": 3},
        "moving_count": {"video": "m.mp4", "candidates": ["3", "1", "2"], "answer": "1"},
    }
    (tmp_path / "json").mkdir()
    (tmp_path / "video/tvqa/frames_fps3_hq/e").mkdir(parents=True)
    for task, row in tasks.items():
        (tmp_path / f"json/{task}.json").write_text(json.dumps([row | {"question": "What?"}]))
    return tmp_path


@pytest.mark.parametrize("folder", ["json", ""])
def test_mvbench(mvbench, folder):
    rows = load(mvbench / folder)
    assert asked(rows) == [
        ("What?\n(A) Sit.\n(B) Go.", "(B) Go.", "mcq", 1.5, 7),
        ("What?\n(A) B\n(B) A", "(B) A", "mcq", 2, 4),
        ("What?\n(A) 3\n(B) 1\n(C) 2", "(B) 1", "mcq", None, None),
    ]
    [written] = json.loads((mvbench / "json/episodic_reasoning.json").read_text())
    assert rows[1].columns == {"class": "episodic_reasoning"} | written
    paths = [os.path.relpath(row.media[0].path, mvbench) for row in rows]
    assert [
        (row.fields["class"], path, row.media[0].frame_rate, row.media[0].fps)
        for row, path in zip(rows, paths, strict=True)
    ] == [
        ("action_sequence", "video/star/Charades_v1_480/a.mp4", None, None),
        ("episodic_reasoning", "video/tvqa/frames_fps3_hq/e", 3, None),
        ("moving_count", "video/clevrer/video_validation/m.mp4", None, None),
    ]


def test_one_task_of_mvbench(mvbench):
    for root in ({}, {"video_root": mvbench}, {"video_root": mvbench / "video"}):
        [row] = load(mvbench / "json/episodic_reasoning.json", **root)
        assert os.path.normpath(row.media[0].path) == f"{mvbench}/video/tvqa/frames_fps3_hq/e"


@pytest.mark.parametrize(
    ("name", "beside"), [("json/moving_count.json", ["video"]), ("mme/test.parquet", ["data"]), ("own/rows.json", [])]
)
def test_a_container_is_told_of_clips_beside_a_benchmarks_folder(tmp_path, name, beside):
    assert folders_beside(make_spec(data_path=tmp_path / name).data) == [tmp_path / folder for folder in beside]


def test_other_files_beside_mvbench(mvbench):
    (path := mvbench / "json/moving_count.json").write_text(json.dumps([hf_row("own.mp4", "How many?")]))
    assert [(row.clip, row.columns) for row in load(path)] == [("own.mp4", None)]
    (mvbench / "json/moving_cuont.json").touch()
    with pytest.raises(RefusedError, match=r"moving_cuont\.json is none of MVBench's tasks"):
        load(mvbench / "json")
