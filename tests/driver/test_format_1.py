"""An unfinished run folder that avlm 0.1 wrote; see tests/fixtures/README.md."""

import json
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import torch

import avlm
from avlm.config.environment import LAUNCH_ID
from avlm.config.resolve import resolve_spec
from avlm.evals.choices.score import score_folder
from avlm.evals.report.page import write_report
from avlm.runs.info import RunInfo
from avlm.runs.status import read_status
from tests.checkpoints.helpers import edit_json
from tests.support.forked_ranks import Launcher
from tests.support.inputs import read_rows, write_rows

FIXTURES = Path(__file__).parents[1] / "fixtures"
STEP = Path("automodel/v05_lora_ref/epoch_0_step_9")
RUN = Path("run")


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    """Beside the adapter lies what that release passed over: a recipe with another rate, and trained weights."""
    for name in ("format-1-run", "automodel"):
        with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)  # the run's paths start at /proc/self/cwd
    (STEP / "config.yaml").write_text("dataset:\n  video_sample_fps: 1\n")
    torch.save({"mlp1.1.weight": torch.zeros(1)}, STEP / "model/non_lora_trainables.bin")


def answers(path):
    return [(record["reasoning_trace"], record["frame_indices"]) for record in read_rows(path)]


def without_the_unknown_key():
    Path("config.yaml").write_text(Path("config.yaml").read_text().replace("wandb_project: tennis", ""))


def test_it_goes_on_with_the_model_that_it_began_with_and_says_so(capsys):
    status = read_status(RUN)
    assert (status.state, status.answered, status.left) == ("stopped", 7, 2)
    journal = (RUN / "rank_results/rank_0.jsonl").read_bytes()
    (STEP / "model/notes.txt").write_text("the best so far")

    summary = avlm.run("config.yaml", resume=True)
    assert (summary.answered, summary.failed) == (9, 0)
    assert answers(summary.predictions) == answers(Path("uninterrupted.jsonl"))
    assert (RUN / "rank_results/rank_0.jsonl").read_bytes().startswith(journal)
    assert json.loads(summary.predictions.with_suffix(".json").read_text())[0]["metadata"] == {"speed": None}

    assert "goes on with the audio tower and the settings that it recorded" in capsys.readouterr().err
    stored = [warning.message for warning in RunInfo.read(RUN).warnings if warning.affects_scores]
    avlm.run("config.yaml", resume=True)  # now from format 2
    assert [warning.message for warning in RunInfo.read(RUN).warnings if warning.affects_scores] == stored
    capsys.readouterr()
    score_folder(RUN)
    scored, page = capsys.readouterr().err, write_report([RUN]).read_text()
    for words in (
        "wandb_project",
        f"avlm 0.1.0 to {avlm.__version__}",
        "non_lora_trainables.bin",
        "runs with scale_input false",
        "video_fps 2.0 (from /proc/self/cwd/run/run_info.json), but the model was trained with 1",
        "prompt would differ, or be refused, in 5 rows",  # a marker, a system text, and the times of one clip
        "ground truth would differ in 1 row",
    ):
        assert words in scored
        assert words in page
    assert json.loads((RUN / "mcq/mcq_results.json").read_text())["total_mcq_questions"] == 9


def test_rows_that_a_new_run_would_fail_are_still_asked_and_counted():
    journal = RUN / "rank_results/rank_0.jsonl"
    write_rows(journal, [record for record in read_rows(journal) if record["id"] not in ("plain", "system")])
    summary = avlm.run("config.yaml", resume=True)
    assert (summary.answered, summary.failed) == (9, 0)
    # The two differ only by `system`. Their recorded answer holds for one version of PyAV, so both are asked again.
    plain, _, with_system, *_ = answers(summary.predictions)
    assert with_system == plain
    (message,) = (warning.message for warning in RunInfo.read(RUN).warnings if "asks 1 more row" in warning.message)
    assert "system text" in message


def test_a_new_run_of_it_is_refused_and_then_answers_otherwise():
    with pytest.raises(avlm.RefusedError, match="wandb_project"):
        avlm.run("config.yaml")
    without_the_unknown_key()
    with pytest.raises(avlm.RefusedError, match="non_lora_trainables"):
        avlm.run("config.yaml")
    (STEP / "model/non_lora_trainables.bin").unlink()
    with pytest.raises(avlm.RefusedError, match="audio_scale_input was None and is True"):
        avlm.run("config.yaml", resume=True, audio_scale_input=True)

    write_rows(Path("rows.jsonl"), read_rows(Path("rows.jsonl"))[-2:])
    then = answers(Path("uninterrupted.jsonl"))[-2:]
    assert answers(avlm.run("config.yaml", video_fps=2).predictions) != then
    assert answers(avlm.run("config.yaml", video_fps=2, audio_scale_input=False).predictions) == then


def test_the_ranks_of_a_job_that_is_requeued_after_an_upgrade_go_on_unasked():
    edit_json(RUN / "run_info.json", lambda info: info["attempts"][0].update(launch_id="job 7"))
    without_the_unknown_key()
    with closing(Launcher()) as launcher:
        assert launcher.start(resolve_spec("config.yaml"), ranks=2, **{LAUNCH_ID: "job 7"}).finish() == [0, 0]
    assert answers(RUN / "predictions.jsonl") == answers(Path("uninterrupted.jsonl"))
    assert len(RunInfo.read(RUN).attempts) == 2
