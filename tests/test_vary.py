"""From `vary` to a sweep's cells."""

import os
import time

import pytest

from avlm.checkpoints.steps import SAVING_SECONDS, step_of
from avlm.config.layers import Override
from avlm.errors import RefusedError
from avlm.launch.cells import resolve_job
from tests.checkpoints.helpers import low_rank, save_adapter
from tests.support.inputs import job_of

RUN = "model_path: /m\ndata_path: /d.jsonl\n"


@pytest.fixture(autouse=True)
def in_a_folder_with_glob_characters(tmp_path, monkeypatch):
    (tmp_path / "[a]*").mkdir()
    monkeypatch.chdir(tmp_path / "[a]*")


@pytest.fixture
def here(tmp_path):
    return tmp_path / "[a]*"


@pytest.fixture
def cells(here):
    def names(text="", *flags):
        (here / "run.yaml").write_text(RUN + text)
        return resolve_job("run.yaml", [Override("vary", flag, "--vary") for flag in flags]).cell_names

    return names


def save_step(folder):
    save_adapter(folder / "model", {"layer": low_rank((4, 4))})
    (folder / "model/automodel_peft_config.json").write_text("{}")
    (folder / "config.yaml").write_text("model: {}")
    return folder


def test_the_cells_are_the_product_and_each_has_its_values():
    job = job_of(model_path="/m", vary={"data_path": ["a/x.jsonl", "b/x.jsonl"], "Video-FPS": [0.5, "4", 4.0]})
    assert job.cell_names == ["a-x,video_fps=0.5", "a-x,video_fps=4", "b-x,video_fps=0.5", "b-x,video_fps=4"]
    assert [(run.data.video_root.name, run.view.video_fps) for run in job.runs][1:3] == [("a", 4), ("b", 0.5)]
    assert [run.run_dir for run in job.runs] == [job.folder / name for name in job.cell_names]


def test_a_glob_is_in_the_order_of_the_steps_and_counts_a_link_once(cells, here):
    names = ["epoch_0_step_99", "epoch_0_step_199", "epoch_2_step_1000", "epoch_10_step_5000"]
    for name in names:
        save_step(here / "ckpt" / name)
    (here / "ckpt/LATEST").symlink_to(names[-1])
    (here / "ckpt/LOWEST_VAL").symlink_to(names[1])
    (here / "ckpt/logs").mkdir()
    assert cells("vary:\n  adapter_path: [~, ckpt/*]") == ["none", *names]
    assert cells("", "adapter_path=ckpt/*/model") == cells("vary: {adapter_path: ckpt/epoch_*}") == names
    assert cells("", "adapter_path=ckpt") == names[-1:]


@pytest.mark.parametrize(
    "name, step", [("epoch_3_step_99/model", 99), ("iter_0000100", 100), ("checkpoint-20", 20), ("step_5/final", None)]
)
def test_a_checkpoints_step(name, step):
    assert step_of(f"/runs/{name}") == step


@pytest.mark.parametrize(
    "lacks", ["weights", "the end of its weights", "the end of its config", "config.yaml", "a template", "the pointer"]
)
def test_a_step_that_is_being_written_is_left_out(cells, here, lacks, capsys):
    old, new = (save_step(here / f"ckpt/epoch_0_step_{number}") for number in (1, 2))
    weights = new / "model/adapter_model.safetensors"
    {
        "weights": weights.unlink,
        "the end of its weights": lambda: os.truncate(weights, weights.stat().st_size - 4),
        "the end of its config": lambda: os.truncate(new / "model/adapter_config.json", 9),
        "config.yaml": lambda: os.truncate(new / "config.yaml", 0),
        "a template": lambda: (old / "model/chat_template.jinja").write_text("{{ messages }}"),
        "the pointer": lambda: (here / "ckpt/LATEST").symlink_to("epoch_0_step_1"),
    }[lacks]()
    assert cells("", "adapter_path=ckpt/epoch_*") == ["epoch_0_step_1"]
    assert "epoch_0_step_2 is left out" in capsys.readouterr().err
    for path in (new, *new.rglob("*")):
        os.utime(path, (0, time.time() - SAVING_SECONDS - 1))
    assert len(cells("", "adapter_path=ckpt/epoch_*")) == (1 if "weights" in lacks or "end" in lacks else 2)


def test_a_flag_beats_the_files_list_for_its_key_alone(cells, here):
    text = "vary: {video_fps: [1, 2], resize: [true, no]}"
    assert cells(text, "video_fps=3") == ["video_fps=3,resize=true", "video_fps=3,resize=false"]
    assert job_of("run.yaml", video_fps=3).cell_names == ["resize=true", "resize=false"]
    assert job_of("run.yaml", video_fps=3, resize=True).sweep is None


def test_a_name_is_never_a_path_another_cells_or_the_sweeps_own():
    files = ["status.jsonl", "a b.jsonl", "a;b.jsonl", ".x.jsonl", f"{'é' * 120}.jsonl"]
    assert job_of(model_path="/m", vary={"data_path": files}).cell_names == [
        "status_2",
        "a_b",
        "a_b_2",
        "_x",
        "é" * 100,
    ]


@pytest.mark.parametrize(
    "text, flags, message",
    [
        ("", ["adapter_path=ckpt/epoch_*"], r"ckpt/epoch_\* \(from --vary\) matches no folder"),
        ("", ["adapter_path=../*"], "matches no finished checkpoint"),
        ("", ["adapter_path="], "an empty value"),
        ("", ["video_fps"], "takes KEY=VALUE"),
        ("", ["fps=2"], "did you mean video_fps"),
        ("", ["ranks=2"], "ranks can't vary"),
        ("", ["video_fps=2,4"], r"video_fps is '2,4' \(from --vary\)"),
        ("vary: [video_fps]", [], "takes a list of values under each key"),
        ("vary: {video_fps: []}", [], "gives video_fps no value"),
        ("vary: {video_fps: [[1, 2]]}", [], "video_fps is a list"),
        ("video_fps: 1\nvary: {video_fps: [2]}", [], "video_fps is both set and varied"),
        ("sweep: {video_fps: [2]}", [], "did you mean vary"),
        (f"vary: {{video_fps: {list(range(999))}, max_new_tokens: {list(range(1, 999))}}}", [], "997,002 cells"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_would_be_ignored_or_absurd_is_refused(cells, text, flags, message):
    with pytest.raises(RefusedError, match=message):
        cells(text, *flags)
