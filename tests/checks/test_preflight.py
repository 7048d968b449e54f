import re
import shutil

import pytest
import torch

import avlm
from avlm.checkpoints.stored import Block
from avlm.engine.packed.sizing import Sizing
from avlm.media.pool import DecodePool
from avlm.runs.info import RUN_INFO, RunInfo
from tests.checkpoints.helpers import IN_PROJ, edit_tensors, low_rank, save_adapter, save_consolidated
from tests.launch.site import install_version
from tests.support import tiny_omni, tiny_vlms
from tests.support.inputs import hf_row, read_rows, write_rows
from tests.support.steps import save_steps


def figure(result, label):
    return re.search(rf"^{label} +(.*)", result.stdout, re.MULTILINE)[1]


def numbers(text):
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", text)]


@pytest.mark.parametrize("model_name", ["nemotron_omni_hf", "hf_vlm"])
def test_the_figures_are_the_runs_and_no_weight_is_read(check, job, model_name, tmp_path, monkeypatch):
    if model_name == "hf_vlm":
        job |= {"model_name": model_name, "model_path": tiny_vlms.save(tmp_path / "vlm", *tiny_vlms.make_smolvlm())}
    with monkeypatch.context() as patch:
        patch.delattr(Block, "read")
        result = check("--decode", max_video_frames=4)
    assert result.exit_code == 0, result.output
    assert not job["base_output_dir"].exists()

    records = read_rows(avlm.run(**job, max_video_frames=4).predictions)
    lengths = [record["prompt_tokens"] for record in records]
    assert numbers(figure(result, "prompt tokens")) == [sum(lengths), min(lengths), max(lengths)]
    assert (figure(result, "rows"), figure(result, "verdict")) == ("12", "no row would fail")
    assert figure(result, "frames") == "13; 2 to 4 a clip, 2 at max_video_frames"
    assert ("2 of them without sound" in figure(result, "clips")) == (model_name != "hf_vlm")
    assert "GiB of weights" in figure(result, "memory a rank")


def test_a_replica_of_several_nodes_is_checked_and_their_number_is_told(check):
    result = check(ranks=1, expert_model_parallel_size=2, max_inference_samples=1)
    assert result.exit_code == 0, result.output
    assert "spans 2 nodes of 1 rank, so submit this with num_nodes a multiple of 2" in " ".join(result.output.split())


def test_a_sweep_names_the_cells_that_would_fail_and_opens_each_clip_once(check, job, tmp_path, monkeypatch):
    save_steps(tmp_path / "ckpt", [1, 2, 3], touch=["in_proj", "nowhere", "A_log"])
    opened, call = [], DecodePool.call
    monkeypatch.setattr(DecodePool, "call", lambda *given: opened.append(given) or call(*given))
    result = check(f"--vary=adapter_path={tmp_path}/ckpt/*", "--vary=adapter_path=none")
    assert (result.exit_code, len(opened)) == (2, 4 + 4)  # and again for all that are refused, with no model's limits
    good, bad = result.stdout.split("== ")[1:]
    assert good.startswith("epoch_0_step_1  epoch_0_step_3  none\n")
    assert "no row would fail" in good
    assert re.match(r"epoch_0_step_2\n.*no place for these tensors", bad)


def test_the_rows_listed_are_those_that_then_fail(check, job, tmp_path):
    (tmp_path / "empty.mp4").touch()
    for size in (1000, 2000):
        (tmp_path / f"cut{size}.mp4").write_bytes((tmp_path / "0.mp4").read_bytes()[:size])
    clips = ["empty.mp4", "empty.mp4", "cut1000.mp4", "cut2000.mp4", "absent.mp4", "ftp://host/a.mp4", "0.mp4"]
    write_rows(job["data_path"], [*(hf_row(clip, "?") for clip in clips), {"id": 8}, hf_row("0.mp4", "long " * 900)])
    result = check()

    assert (result.exit_code, figure(result, "verdict")) == (2, "8 rows would fail")
    assert avlm.run(**job).failed == 8
    for cause, places in {
        "2 rows: the file is empty": "line 1 and 1 more row: .*empty.mp4",
        "2 rows: the file is truncated.*": "line 3: .*cut1000.mp4.*\n  line 4: .*cut2000.mp4",
        "1 row: No such file.*": "line 5: .*absent.mp4",
        "1 row: a URL.*": "line 6",
        "1 row: the row has neither.*": "line 8",
        "1 row: the prompt has .* context is 4,096.*": "line 9",
    }.items():
        assert re.search(f"{cause}\n  {places}", result.stdout), result.stdout


def test_one_refusal_hides_no_other(check, job, tmp_path, native):
    model = shutil.copytree(native, tmp_path / "model")
    edit_tensors(model / "model.safetensors", lambda tensors: tensors.update(stray=torch.zeros(1)))
    with job["data_path"].open("a") as data:
        data.write('{"id": \n7\n{"video": "absent.mp4", "conversations": [{"from": "human", "value": "?"}]}\n')
    result = check(model_path=model, base_output_dir=job["data_path"])

    assert (result.exit_code, figure(result, "verdict")) == (2, "the run would be refused")
    for part in (
        "no place for these tensors of the checkpoint: stray",
        "line 13",
        "line 14",
        "line 15: ",
        "is not a folder that you may write to; check base_output_dir",
    ):
        assert part in result.stdout


def test_a_wrong_video_root_and_another_runs_folder_are_refused(check, job, tmp_path):
    assert "none of the 4 clips exists" in check(video_root=tmp_path / "elsewhere").stdout
    avlm.run(**job, max_inference_samples=1)
    result = check("--resume", max_inference_samples=1, video_fps=1)
    assert (result.exit_code, "video_fps was 2.0 and is 1.0" in result.stdout) == (2, True)


def test_transformers_own_models_are_matched_by_name_and_shape(check, tmp_path):
    model = tiny_vlms.save(tmp_path / "vlm", *tiny_vlms.make_smolvlm())
    edit_tensors(model / "model.safetensors", lambda tensors: tensors.update({"lm_head.weight": torch.zeros(3, 3)}))
    result = check(model_name="hf_vlm", model_path=model)
    assert (result.exit_code, "lm_head.weight has the shape [3, 3]" in result.stdout) == (2, True)


def test_an_adapter_must_fit_and_an_untrained_one_is_a_warning(check, tmp_path):
    shape = tiny_omni.make_model().language_model.model.layers[0].mixer.in_proj.weight.shape
    a, b = low_rank(shape)
    trained, untrained, misshapen = (
        check(adapter_path=save_adapter(tmp_path / str(number), {IN_PROJ: factors}), max_inference_samples=1)
        for number, factors in enumerate([(a, b), (a, 0 * b), (a, b[1:])])
    )
    assert [result.exit_code for result in (trained, untrained, misshapen)] == [0, 0, 2]
    assert ["all zero" in result.stderr for result in (trained, untrained)] == [False, True]
    assert "in_proj.weight has the shape" in misshapen.stdout


def test_megatron_files_and_the_frame_settings_that_their_training_recorded(check, tiny, tmp_path):
    adapter = shutil.copytree(tiny / "megatron/b08_dist_loraall_tp2ep2etp1", tmp_path / "adapter")
    (recipe,) = adapter.glob("*/run_config.yaml")
    recorded = "dataset: {video_sample_fps: 2, max_video_frames: 32, task_encoder: {resize_to_512: true}}"
    recipe.write_text(recipe.read_text().replace("dataset: null", recorded))
    paths = {"model_path": tiny / "megatron/b08_dist_base_tp2ep1etp2", "hf_model_path": tiny / "config-only"}
    paths |= {"adapter_path": adapter, "video_fps": 2, "max_video_frames": 128, "resize": False}
    result = check(**paths, model_name="nemotron_omni_mbridge", expert_model_parallel_size=2)

    assert result.exit_code == 0, result.output
    assert re.findall(r"warning: (\w+) .* trained with (\w+)", result.stderr) == [
        ("max_video_frames", "32"),
        ("resize", "true"),
    ]


def test_an_automodel_steps_frame_settings_are_a_runs_defaults(job, native, tmp_path):
    step = save_consolidated(tmp_path / "epoch_0_step_9", native)
    (step / "config.yaml").write_text("validation_dataset: {video_sample_fps: 2}\ndataset: {video_sample_fps: 0.5}\n")
    avlm.run(**job | {"model_path": step}, max_inference_samples=1)
    info = RunInfo.read(next(tmp_path.rglob(RUN_INFO)).parent)
    assert (info.settings["video_fps"], info.sources["video_fps"]) == (0.5, str(step / "config.yaml"))


@pytest.mark.parametrize("batch_size, tokens", [(None, 3600), (None, 250_000), (200, 3600)])
def test_the_memory_that_is_said_to_do_does(batch_size, tokens):
    sizing, sizes = Sizing(batch_size), (49_000_000, 6144)
    assert sizing.choose(sizing.least_free(*sizes, tokens), *sizes, "cuda").kv_tokens >= tokens


def test_a_plug_in_that_cannot_be_imported_does_not_pass(check, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install_version(tmp_path, "acme", "1"))
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[avlm.loaders]\nacme = acme_is_absent:load\n")
    with pytest.raises(ModuleNotFoundError, match="acme_is_absent"):
        check(model_name="acme")


def test_bad_rows_are_listed_though_no_clip_exists(check, job):
    write_rows(job["data_path"], [hf_row("absent.mp4", "?"), hf_row("absent.mp4", "")])
    result = check()
    assert "none of the 1 clips exists" in result.stdout
    assert "1 row: the question is empty" in result.stdout
    assert (result.exit_code, figure(result, "rows")) == (2, "2")


def test_a_second_medium_that_would_fail_is_the_one_named(check, job):
    turns = [{"role": "user", "content": "<video><video>Which?"}]
    rows = [{"videos": ["0.mp4", second], "messages": turns} for second in ("gone.mp4", "lost.mp4", "2.mp4")]
    write_rows(job["data_path"], rows)
    assert re.search("2 rows: No such file.*\n  line 1: .*gone.mp4\n  line 2: .*lost.mp4", check().stdout)
