"""The commands as users start them, each in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor

import pytest
from hatchling.builders.wheel import WheelBuilder

import avlm
from avlm.config.resolve import CHECKOUT_ROOT
from avlm.demo import write_example
from avlm.media.clip import MediaOptions
from avlm.media.frame_rule import FrameRule
from avlm.media.reader import read_clip
from tests.support.inputs import hf_row, open_dataset, read_rows, write_clip, write_rows

DRIVER = CHECKOUT_ROOT / "avlm/inference/common/run_inference.py"


def command(*words, cwd=CHECKOUT_ROOT, python=sys.executable, **variables):
    return subprocess.run(
        [python, *map(str, words)], cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )


@pytest.fixture
def config(tmp_path, native):
    write_clip(tmp_path / "clip.mp4")
    write_rows(
        tmp_path / "rows.jsonl", [hf_row("clip.mp4", "Who?"), hf_row("absent.mp4", "Who?"), hf_row("clip.mp4", "Why?")]
    )
    (tmp_path / "my.yaml").write_text(f"model_path: {native}\ndata_path: rows.jsonl\nmax_new_tokens: 3\ndevice: cpu\n")
    return tmp_path / "my.yaml"


def test_the_driver_script_takes_its_flags_and_variables_and_reports_failed_rows(config, tmp_path):
    flags = ["--config", "my.yaml", "--base-output-dir", "out", "--max-inference-samples-seed", "-1", "--resume"]
    result = command(DRIVER, *flags, cwd=tmp_path, INFERENCE_NAME="step 4", MAX_INFERENCE_SAMPLES="2")

    assert result.returncode == 3, result.stderr
    assert "2: 1 answered, 1 failed" in result.stderr
    assert [row["inference_status"] for row in read_rows(tmp_path / "out/step 4/predictions.jsonl")] == [
        "success",
        "failed",
    ]


def test_our_ranks_and_a_users_own_torchrun_share_a_machine(config, tmp_path):
    flags = ["--config", config, "--base-output-dir", tmp_path]
    ours = ["-m", "avlm", "run", *flags, "--inference-name=ours", "--ranks=2"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"]
    theirs = [*torchrun, DRIVER, *flags, "--inference-name=theirs", "--max-inference-samples=1"]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda words: command(*words, cwd=tmp_path), [ours, theirs]))

    assert [result.returncode for result in results] == [3, 0], [result.stderr for result in results]
    assert json.loads((tmp_path / "ours/run_info.json").read_text())["attempts"][0]["ranks"] == 2
    assert read_rows(tmp_path / "ours/predictions.jsonl")[:1] == read_rows(tmp_path / "theirs/predictions.jsonl")


def test_a_refusal_is_one_message_and_no_traceback(config):
    result = command("-m", "avlm", "run", "--config", config, "--set", "video_fsp=4")
    assert (result.returncode, result.stderr) == (
        2,
        "error: video_fsp (from --set) is not a setting; did you mean video_fps?\n",
    )


def test_status_and_a_partial_merge_need_only_the_folder_and_no_torch(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = avlm.run(config).predictions.parent
    journal = folder / "rank_results/rank_0.jsonl"
    journal.write_bytes(journal.read_bytes()[:-9])
    (folder / "predictions.jsonl").unlink()
    (tmp_path / "rows.jsonl").unlink()
    helped, status, merged = (
        command("-X", "importtime", "-m", "avlm", *words)
        for words in (["--help"], ["status", folder, "--json"], ["merge", folder])
    )

    assert all(result.returncode == 0 and " torch\n" not in result.stderr for result in (helped, status, merged))
    assert [json.loads(status.stdout)[key] for key in ("rows", "answered", "failed", "left")] == [3, 1, 1, 1]
    assert "partial: 2 of 3 rows" in merged.stderr
    assert len(read_rows(folder / "predictions.partial.jsonl")) == 2
    assert not (folder / "predictions.jsonl").exists()


def test_a_wheel_runs_outside_the_checkout_with_its_templates(config, tmp_path, native):
    """The new environment borrows this one's dependencies, but not its link to the checkout."""
    (wheel,) = WheelBuilder(str(CHECKOUT_ROOT)).build(directory=str(tmp_path), versions=["standard"])
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    shutil.unpack_archive(wheel, site, "zip")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--model-path", native, "--data-path", "rows.jsonl", "--set", "video_root=.", "--set", "max_new_tokens=2"]
    result = command(
        *("-m", "avlm", "run", "--config", "avlm/inference/automodel/configs/default_sft.yaml", *flags),
        cwd=tmp_path,
        python=tmp_path / "env/bin/python",
        MAX_INFERENCE_SAMPLES="1",
        CUDA_VISIBLE_DEVICES="",
        PYTHONPATH="",
    )

    assert result.returncode == 0, result.stderr
    assert f"[{site}/avlm/inference/automodel/configs/default_sft.yaml]" in result.stderr
    assert len(read_rows(tmp_path / "avlm/inference/outputs/automodel_inference_sft/predictions.jsonl")) == 1


def test_the_demos_clips_show_what_their_answers_say_whatever_is_exported(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_PATH", "/elsewhere.jsonl")
    dataset = open_dataset(write_example(tmp_path).common)
    colours = {"white": (255, 255, 255), "black": (0, 0, 0), "green": (0, 128, 0)}
    assert len(dataset.clips) == 3
    for (clip,), indices in dataset.clips:
        truths = {row.fields["class"]: row.ground_truth for row in map(dataset.row, indices)}
        corner = read_clip(clip.path, MediaOptions(FrameRule(2, 4))).frames[0, 0, 0]
        assert corner.tolist() == pytest.approx(colours[truths["background"].split()[1]], abs=8)
    dataset.close()
