"""Sweeps through the driver. A mixed model raises no error, so each cell is compared with a run of its own."""

import gc
import json
import os
import random
import shutil
import signal
import time
import weakref
from collections import Counter
from contextlib import closing
from functools import partial, partialmethod
from types import SimpleNamespace

import pytest
import torch

import avlm
from avlm.driver import blocks
from avlm.driver.holder import ModelHolder
from avlm.engine.packed.runner import PackedRunner
from avlm.families.omni import loader as omni_loader
from avlm.families.omni import resident
from avlm.families.omni.towers import OmniEncoder
from avlm.media.pool import DecodePool
from avlm.runs.info import RunInfo
from avlm.runs.status import read_status
from avlm.runs.sweep import SweepInfo
from tests.support import tiny_omni
from tests.support.forked_ranks import Launcher
from tests.support.inputs import hf_row, job_of, read_rows, write_clip, write_rows
from tests.support.steps import save_steps
from tests.support.waiting import wait_until

CLIPS = 6


@pytest.fixture(scope="module")
def training(tmp_path_factory, native):
    """Three adapters and two eval sets, which have some clips in common, with each cell as a run of its own."""
    folder = tmp_path_factory.mktemp("training")
    clips = [write_clip(folder / f"{seed}.mp4", frames=10, sound=seed % 2 == 0, seed=seed) for seed in range(CLIPS)]
    sets = [
        write_rows(folder / "seen.jsonl", [hf_row(clip, "Qué?" * n) for n in (1, 2) for clip in clips[:4]]),
        write_rows(folder / "unseen.jsonl", [hf_row(clip, "Who won?") for clip in clips[2:]]),
    ]
    steps = save_steps(folder / "ckpt", [9, 99, 199])
    common = {"model_path": native, "max_new_tokens": 5, "device": "cpu", "batch_size": 4, "decode_workers": 1}
    alone = {}
    for step in ["none", *steps]:
        for data in sets:
            name = f"{getattr(step, 'name', step)},{data.stem}"
            summary = avlm.run(**common, adapter_path=step, data_path=data, base_output_dir=folder, inference_name=name)
            alone[name] = summary.predictions.read_bytes()
    assert len(set(alone.values())) == len(alone)
    vary = {"adapter_path": ["none", folder / "ckpt/epoch_*"], "data_path": sets}
    return SimpleNamespace(steps=steps, sets=sets, common=common, vary=vary, alone=alone)


@pytest.fixture
def sweep(training, tmp_path):
    return partial(avlm.run, **training.common, vary=training.vary, base_output_dir=tmp_path)


@pytest.fixture
def launcher():
    with closing(Launcher()) as launcher:
        yield launcher


def predictions(folder):
    return {path.parent.name: path.read_bytes() for path in folder.glob("*/predictions.jsonl")}


def journal_lines(folder, pattern="*/rank_results/*.jsonl"):
    return [line for path in folder.glob(pattern) for line in path.read_bytes().split(b"\n")[:-1]]


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def test_each_cell_is_a_run_of_its_own_and_the_load_the_decoding_and_the_features_are_shared(
    training, sweep, monkeypatch
):
    watched = [(omni_loader, "load"), (DecodePool, "read"), (OmniEncoder, "encode")]
    loads, reads, encodings = (count_calls(monkeypatch, *what) for what in watched)
    summary = sweep()

    assert list(summary.cells) == list(training.alone) == [c.name for c in SweepInfo.find(summary.predictions).cells]
    assert predictions(summary.predictions) == training.alone
    assert (len(loads), len(reads), len(encodings)) == (1, CLIPS, CLIPS)
    status = read_status(summary.predictions)
    assert (status.state, status.answered, summary.answered) == ("finished", 48, 48)
    assert {cell.state for cell in status.cells} == {"finished"}
    assert "merged into" in RunInfo.read(summary.predictions / "epoch_0_step_99,seen").attempts[0].details["adapter"]


def test_each_cells_logits_are_those_of_a_run_of_its_own(training, device, tmp_path, monkeypatch):
    """With adapters on other tensors each, among them a projector, which must not get the others' features."""
    steps = save_steps(tmp_path / "ckpt", [1, 2, 3, 4], touch=["in_proj", "projector", "A_log", "in_proj"])
    (steps[3] / "automodel_peft_config.json").write_text("{}")  # whose audio tower scales its input
    common = training.common | {"data_path": training.sets[0], "device": device.type, "dtype": "float32", "ranks": 1}
    turns, start, renew = [], PackedRunner.__init__, PackedRunner.read_weights

    def observe(key, logits):
        turns[-1].setdefault(key, []).append(logits.cpu().clone())

    monkeypatch.setattr(PackedRunner, "__init__", lambda runner, *given: start(runner, *given[:-1], observe))
    monkeypatch.setattr(PackedRunner, "read_weights", lambda runner: turns.append({}) or renew(runner))
    avlm.run(**common, vary={"adapter_path": steps}, base_output_dir=tmp_path)
    for step in steps:
        avlm.run(**common, adapter_path=step, base_output_dir=tmp_path, inference_name="alone")

    logits = [torch.stack([step for row in sorted(turn) for step in turn[row][:2]]) for turn in turns if turn]
    assert len(logits) == 2 * len(steps)
    for number in range(len(steps)):
        torch.testing.assert_close(logits[number], logits[len(steps) + number], atol=1e-5, rtol=1e-5)
        assert not torch.allclose(logits[number], logits[number - 1], atol=1e-3)


@pytest.mark.parametrize("clips_that_fit", [0, 2])
def test_what_is_held_of_the_clips_stays_within_the_budget(training, sweep, monkeypatch, clips_that_fit):
    held, settle = [], blocks.Block.settle

    def settle_and_weigh(block, *arguments):
        settle(block, *arguments)
        held.append(sum(clip.counted_bytes for clip in block.held.values()))

    budget = clips_that_fit * 75_000  # a second of sound, and a few features
    monkeypatch.setattr(blocks, "MAX_HELD_BYTES", budget)
    monkeypatch.setattr(blocks.Block, "settle", settle_and_weigh)
    assert predictions(sweep(batch_size=1).predictions) == training.alone
    assert budget / 2 <= max(held) <= budget


def test_sets_with_a_clip_in_common_still_encode_each_clip_once(training, sweep, tmp_path, monkeypatch):
    clips = [shutil.copy(training.sets[0].with_name("0.mp4"), tmp_path / f"{number}.mp4") for number in range(21)]
    sets = [write_rows(tmp_path / f"{at}.jsonl", [hf_row(clip, "?") for clip in clips[at : at + 11]]) for at in (0, 10)]
    monkeypatch.setattr(blocks, "MAX_HELD_BYTES", 5 * 75_000)  # a block then begins with the last of the first set
    encodings = count_calls(monkeypatch, OmniEncoder, "encode")
    summary = sweep(vary={"adapter_path": training.steps[:2], "data_path": sets}, batch_size=1, max_new_tokens=1)
    assert (summary.answered, len(encodings)) == (4 * 11, len(clips))


@pytest.mark.parametrize("seed", range(int(os.environ.get("AVLM_KILL_TRIALS", "2"))))
def test_a_sweep_killed_at_random_moments_gives_each_cell_every_row_once(training, tmp_path, launcher, seed):
    draw, job = random.Random(seed), partial(job_of, **training.common, vary=training.vary, base_output_dir=tmp_path)
    folder = job().folder
    for rows in sorted(draw.sample(range(-8, 49), 3)):  # none yet: while planning or loading; all: while merging
        launcher.start(job(resume=True), ranks=draw.randint(1, 3), AVLM_LAUNCH_ID=rows)
        wait_until(lambda: len(journal_lines(folder)) >= rows or not all(p.is_alive() for p in launcher.processes))  # noqa: B023
        time.sleep(draw.uniform(0, 0.02 if rows > 0 else 0.8))
        for process in draw.sample(launcher.processes, draw.randint(1, len(launcher.processes))):
            process.kill()
        launcher.finish()

    assert set(launcher.start(job(resume=True), ranks=draw.randint(1, 3)).finish()) == {0}
    assert predictions(folder) == training.alone
    for name, expected in training.alone.items():
        assert Counter(journal_lines(folder / name, "rank_results/*.jsonl")) == Counter(expected.splitlines())


def die_on_row(index):
    launch = PackedRunner.launch

    def launch_or_die(runner, plan):
        if any(row.request.row == index for row, _ in plan.steps):
            os.kill(os.getpid(), signal.SIGKILL)
        return launch(runner, plan)

    PackedRunner.launch = launch_or_die


def test_a_clip_that_kills_its_rank_costs_a_sweep_no_more_restarts_than_a_run(training, tmp_path, launcher):
    job = job_of(
        **training.common, data_path=training.sets[1], vary={"adapter_path": training.steps}, base_output_dir=tmp_path
    )
    crashed = [any(launcher.start(job, 1, partial(die_on_row, 1)).finish()) for _ in range(4)]
    assert crashed == [True, True, True, False]
    assert [(cell.answered, cell.failed) for cell in read_status(job.folder).cells] == [(3, 1)] * 3
    assert not (job.folder / "previous").exists()


def die_with(adapter):
    """In every pass."""
    apply, launch = resident.Resident._apply, PackedRunner.launch

    def apply_and_spoil(model, variant, prompter):
        is_spoilt = variant.spec.weights.adapter_path == str(adapter)
        PackedRunner.launch = (lambda *_: os.kill(os.getpid(), signal.SIGKILL)) if is_spoilt else launch
        apply(model, variant, prompter)

    resident.Resident._apply = apply_and_spoil


def test_an_adapter_that_kills_every_rank_is_left_until_the_others_are_finished(training, tmp_path, launcher):
    job = job_of(**training.common, vary=training.vary | {"adapter_path": training.steps}, base_output_dir=tmp_path)
    assert all(any(launcher.start(job, 1, partial(die_with, training.steps[0])).finish()) for _ in range(3))
    assert predictions(job.folder) == {name: training.alone[name] for name in job.cell_names[2:]}


def die_in(steps, *paths, how=signal.SIGKILL):
    """With any of those adapters or bases."""

    def take_step(holder, original, run):
        if {run.spec.weights.adapter_path, run.spec.weights.model_path} & set(map(str, paths)):
            os.kill(os.getpid(), how)
        original(holder, run)

    for step in steps:
        setattr(ModelHolder, step, partialmethod(take_step, getattr(ModelHolder, step)))


die_loading = partial(die_in, ["_describe_or_load"])
GIVEN_UP = "a rank died 3 times while loading this model; --resume tries it again"


def attempts(launcher, job, ranks, prepare, count):
    """Whether a rank was killed in each attempt of one launch."""
    return [-signal.SIGKILL in launcher.start(job, ranks, prepare, AVLM_LAUNCH_ID=1).finish() for _ in range(count)]


@pytest.mark.parametrize(
    ("steps", "bad", "ranks"), [(["_describe_or_load"], 0, 2), (["_start", "_apply_watched"], 1, 1)]
)
def test_an_adapter_that_kills_the_rank_that_loads_it_fails_alone(training, tmp_path, launcher, steps, bad, ranks):
    adapter, vary = training.steps[bad], {"adapter_path": training.steps}
    job = job_of(**training.common, data_path=training.sets[0], vary=vary, base_output_dir=tmp_path, resume=True)
    alone = {name: training.alone[f"{name},seen"] for name in job.cell_names}
    assert attempts(launcher, job, ranks, partial(die_in, steps, adapter), 2) == [True, True]
    assert predictions(job.folder) == {name: alone[name] for name in alone if name != adapter.name}
    assert attempts(launcher, job, ranks, partial(die_in, steps, adapter), 2) == [True, False]
    assert {cell.name: cell.error for cell in SweepInfo.find(job.folder).cells if cell.error} == {
        adapter.name: GIVEN_UP
    }

    assert not any(launcher.start(job, ranks, AVLM_LAUNCH_ID=2).finish())
    assert predictions(job.folder) == alone


def test_a_base_that_kills_its_loader_holds_up_no_other_base(training, native, tmp_path, launcher):
    bad = shutil.copytree(native, tmp_path / "bad")
    common = {key: value for key, value in training.common.items() if key != "model_path"}
    vary = {"model_path": [bad, native], "adapter_path": training.steps}
    job = job_of(**common, data_path=training.sets[0], vary=vary, base_output_dir=tmp_path)
    assert attempts(launcher, job, 1, partial(die_loading, bad), 2) == [True, True]
    expected = [training.alone[f"{step.name},seen"] for step in training.steps]
    assert predictions(job.folder) == dict(zip(job.cell_names[3:], expected, strict=True))


def test_a_sweep_whose_only_model_was_given_up_resumes(training, native, tmp_path, launcher):
    job = job_of(**training.common, vary={"data_path": training.sets}, base_output_dir=tmp_path, resume=True)
    assert attempts(launcher, job, 1, partial(die_loading, native), 5) == [True, True, True, False, False]
    assert [cell.error for cell in SweepInfo.find(job.folder).cells] == [GIVEN_UP] * 2
    assert launcher.start(job, 1, AVLM_LAUNCH_ID=2).finish() == [0]
    assert predictions(job.folder) == {name: training.alone[f"none,{name}"] for name in job.cell_names}


def test_kills_that_strike_a_load_now_and_then_and_orderly_stops_fail_no_cell(training, native, tmp_path, launcher):
    job = job_of(**training.common, vary={"data_path": training.sets}, base_output_dir=tmp_path)
    killed, stopped = partial(die_loading, native), partial(die_loading, native, how=signal.SIGTERM)
    for prepare, ending in [(killed, -9), (killed, -9), (stopped, 4), (killed, -9), (None, 0)]:
        assert launcher.start(job, 1, prepare, AVLM_LAUNCH_ID=1).finish() == [ending]
    assert predictions(job.folder) == {name: training.alone[f"none,{name}"] for name in job.cell_names}


def test_without_restarts_each_resume_gets_past_more_of_what_kills_the_loader(training, tmp_path, launcher):
    vary = {"adapter_path": training.steps}
    job = job_of(**training.common, data_path=training.sets[0], vary=vary, base_output_dir=tmp_path, resume=True)
    for launch in range(3):
        assert launcher.start(job, 1, partial(die_loading, *training.steps[:2]), AVLM_LAUNCH_ID=launch).finish() == [-9]
    assert list(predictions(job.folder)) == [training.steps[2].name]


def test_one_kill_during_a_load_puts_no_model_behind_one_that_always_crashes(training, tmp_path, launcher):
    healthy, bad = training.steps[:2]
    job = job_of(
        **training.common, data_path=training.sets[0], vary={"adapter_path": [healthy, bad]}, base_output_dir=tmp_path
    )
    assert all(attempts(launcher, job, 1, partial(die_loading, healthy), 1))
    assert all(attempts(launcher, job, 1, partial(die_with, bad), 3))
    assert list(predictions(job.folder)) == [healthy.name]


def die_loading_beside_a_slow_rank(adapter):
    die_loading(adapter)
    if os.environ["RANK"] == "1":
        launch = PackedRunner.launch
        PackedRunner.launch = lambda *arguments: time.sleep(0.3) or launch(*arguments)


def test_no_rank_runs_ahead_to_a_suspect_while_another_is_answering(training, tmp_path, launcher):
    vary, bad = {"adapter_path": training.steps[:2]}, training.steps[0]
    job = job_of(**training.common, data_path=training.sets[0], vary=vary, base_output_dir=tmp_path)
    assert attempts(launcher, job, 2, partial(die_loading_beside_a_slow_rank, bad), 2) == [True, True]
    assert list(predictions(job.folder)) == [training.steps[1].name]


def beside_a_stuck_rank(die, cause):
    """Rank 1 never ends its load, and is killed with no chance to tidy up."""
    if os.environ["RANK"] == "1":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        ModelHolder._describe_or_load = lambda *_: time.sleep(60)
    else:
        die(cause)


def test_a_model_that_was_loading_when_a_clip_killed_its_rank_is_not_given_up(training, tmp_path, launcher):
    vary = {"adapter_path": training.steps[:1]}
    job = job_of(**training.common, data_path=training.sets[1], vary=vary, base_output_dir=tmp_path)
    assert all(attempts(launcher, job, 2, partial(beside_a_stuck_rank, die_on_row, 1), 3))
    assert attempts(launcher, job, 2, partial(die_on_row, 1), 1) == [False]
    assert [(cell.state, cell.answered, cell.failed) for cell in read_status(job.folder).cells] == [("finished", 3, 1)]


def test_a_model_that_was_loading_when_another_killed_its_rank_is_answered(training, tmp_path, launcher):
    vary, bad = {"adapter_path": training.steps[:2]}, training.steps[1]
    job = job_of(**training.common, data_path=training.sets[0], vary=vary, base_output_dir=tmp_path)
    assert attempts(launcher, job, 2, partial(beside_a_stuck_rank, die_loading, bad), 2) == [True, True]
    assert list(predictions(job.folder)) == [training.steps[0].name]


def test_a_split_model_changes_adapters_and_bases_and_passes_over_a_bad_adapter(training, native, tmp_path, launcher):
    bad = save_steps(tmp_path / "ckpt", [5], touch=["nowhere"])[0]
    bases = [native, shutil.copytree(native, tmp_path / "copy")]
    vary = {"model_path": bases, "adapter_path": [bad, training.steps[0], "none", training.steps[1]]}
    common = {key: value for key, value in training.common.items() if key != "model_path"}
    job = job_of(
        **common, data_path=training.sets[0], vary=vary, tensor_model_parallel_size=2, base_output_dir=tmp_path
    )
    assert launcher.start(job, 2).finish() == [0, 0]
    names = ["epoch_0_step_9", "none", "epoch_0_step_99"]
    expected = {f"{base.name},{name}": training.alone[f"{name},seen"] for base in bases for name in names}
    assert predictions(job.folder) == expected


def test_whole_checkpoints_are_loaded_once_each_and_one_at_a_time(training, native, tmp_path, monkeypatch):
    other = tiny_omni.save_native(tmp_path / "other", tiny_omni.make_model(seed=1))
    models, allocate = [], resident.allocate_model

    def allocate_alone(*arguments):
        assert not any(model() for model in models), "the last model is still in memory"
        models.append(weakref.ref((model := allocate(*arguments)).language_model.lm_head.weight))
        return model

    monkeypatch.setattr(resident, "allocate_model", allocate_alone)
    gc.disable()
    try:
        vary = {"data_path": training.sets, "model_path": [other, native]}
        summary = avlm.run(**training.common | {"model_path": None}, vary=vary, base_output_dir=tmp_path)
    finally:
        gc.enable()
    found = predictions(summary.predictions)
    assert (len(models), summary.failed_cells) == (2, {})
    assert found[f"seen,{native.name}"] == training.alone["none,seen"] != found["seen,other"]


def test_views_and_sampling_vary_on_one_load(training, tmp_path, monkeypatch):
    common = training.common | {"data_path": training.sets[1], "max_new_tokens": None, "base_output_dir": tmp_path}
    loads = count_calls(monkeypatch, omni_loader, "load")
    found = predictions(avlm.run(**common, vary={"video_fps": [2, 4], "max_new_tokens": [5, 2]}).predictions)
    assert len(loads) == 1
    assert found["video_fps=2,max_new_tokens=5"] == training.alone["none,unseen"]
    alone = avlm.run(**common | {"max_new_tokens": 2}, video_fps=4, inference_name="alone")
    assert found["video_fps=4,max_new_tokens=2"] == alone.predictions.read_bytes()


def test_cells_that_fail_stop_no_other_and_a_resume_answers_them(training, sweep, tmp_path, monkeypatch):
    """One adapter doesn't fit the model, and training deletes another while the sweep runs. A chmod does no harm."""
    bad, good, deleted = (shutil.copytree(step, tmp_path / "ckpt" / step.name) for step in training.steps)
    shutil.copytree(save_steps(tmp_path / "bad", [1], touch=["nowhere"])[0], bad, dirs_exist_ok=True)
    settings = {"vary": {"adapter_path": ["none", bad, good, deleted]}, "data_path": training.sets[0]}
    launch = PackedRunner.launch

    def meddle_and_launch(*arguments):
        if deleted.exists():
            shutil.rmtree(deleted)
            (good / "adapter_model.safetensors").chmod(0o400)
        return launch(*arguments)

    with monkeypatch.context() as patched:
        patched.setattr(PackedRunner, "launch", meddle_and_launch)
        summary = sweep(**settings)

    assert predictions(summary.predictions) == {name: training.alone[f"{name},seen"] for name in ("none", good.name)}
    assert (list(summary.cells), summary.exit_status) == (["none", good.name], 3)
    assert summary.failed_cells[deleted.name] == f"{deleted} was deleted or moved after the job began"
    assert "no place for these tensors" in summary.failed_cells[bad.name]
    cells = read_status(summary.predictions).cells
    assert [(cell.state, cell.cause) for cell in cells] == [
        ("finished", None),
        ("failed", summary.failed_cells[bad.name]),
        ("finished", None),
        ("failed", summary.failed_cells[deleted.name]),
    ]

    shutil.copytree(training.steps[0], bad, dirs_exist_ok=True)
    shutil.copytree(training.steps[2], deleted)
    assert sweep(**settings, resume=True).failed_cells == {}
    assert predictions(summary.predictions) == {cell.name: training.alone[f"{cell.name},seen"] for cell in cells}


def test_a_cell_that_runs_out_of_memory_fails_alone(training, sweep, monkeypatch):
    turns, renew = iter([False, False, True, False]), PackedRunner.read_weights

    def renew_or_fail(runner):
        if next(turns, False):
            raise torch.OutOfMemoryError
        renew(runner)

    monkeypatch.setattr(PackedRunner, "read_weights", renew_or_fail)
    summary = sweep(vary={"adapter_path": training.steps}, data_path=training.sets[1])
    assert [cell.state for cell in read_status(summary.predictions).cells] == ["finished", "failed", "finished"]


def test_an_unfinished_cell_that_a_resume_no_longer_has_says_so(training, sweep, tmp_path, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(PackedRunner, "launch", lambda *_: signal.default_int_handler(0, None))
        sweep(vary={"adapter_path": training.steps[:2]}, data_path=training.sets[1])
    sweep(vary={"adapter_path": training.steps[1:2]}, data_path=training.sets[1], resume=True)
    left, finished = read_status(tmp_path / "infer").cells
    assert (left.state, finished.state) == ("failed", "finished")
    assert "no longer among the sweep's values" in left.cause


def test_a_resume_answers_a_step_that_was_saved_again_and_keeps_one_of_its_name_apart(training, sweep, tmp_path):
    step, namesake = (tmp_path / training_run / "step_1" for training_run in "ab")
    follow = partial(sweep, data_path=training.sets[1], resume=True)
    follow(vary={"adapter_path": [shutil.copytree(training.steps[0], step)]})
    shutil.copytree(training.steps[1], step, dirs_exist_ok=True)
    with pytest.raises(avlm.RefusedError, match="max_new_tokens was 5"):
        follow(vary={"adapter_path": [step]}, max_new_tokens=2)
    follow(vary={"adapter_path": [step]})
    shutil.rmtree(step)
    folder = follow(vary={"adapter_path": [shutil.copytree(training.steps[2], namesake)]}).predictions
    first, second, third = (training.alone[f"{step.name},unseen"] for step in training.steps)
    assert predictions(folder) == {"step_1": second, "b-step_1": third}
    assert list(predictions(folder / "step_1/previous").values()) == [first]


def test_a_sweep_that_is_kept_in_its_checkpoints_never_moves_them(training, sweep, tmp_path):
    step = shutil.copytree(training.steps[0], tmp_path / "infer/step_1")
    for _ in range(2):
        assert sweep(vary={"adapter_path": [step]}, data_path=training.sets[1]).answered == 4
    assert (step / "adapter_model.safetensors").exists()
    assert len(list(tmp_path.glob("infer/previous/*/step_1/predictions.jsonl"))) == 1


def test_every_cell_is_checked_before_anything_is_written(training, sweep, tmp_path):
    vary = {"adapter_path": [training.steps[0], "/gone"], "data_path": [training.sets[0], "/gone.jsonl"]}
    with pytest.raises(avlm.RefusedError, match=r"(?s)epoch_0_step_9,gone, gone,gone: .*gone.jsonl.*gone,seen: "):
        sweep(vary=vary)
    assert not list(tmp_path.iterdir())


def test_a_resume_follows_a_training_run(training, sweep, tmp_path):
    first, second, third = (tmp_path / "ckpt" / step.name for step in training.steps)
    follow = partial(
        sweep, vary={"adapter_path": ["none", tmp_path / "ckpt/*"]}, data_path=training.sets[1], resume=True
    )
    shutil.copytree(training.steps[0], first)
    folder = follow().predictions
    before = {path: path.stat().st_mtime_ns for path in folder.glob("*/*.json*") if path.parent.name != "status"}

    shutil.rmtree(first)
    shutil.copytree(training.steps[1], second)
    os.truncate(shutil.copytree(training.steps[2], third) / "adapter_model.safetensors", 500)
    assert list(follow().cells) == ["none", second.name]
    (folder / "scores.csv").write_text("of three cells")
    follow()
    assert (folder / "scores.csv").exists()
    shutil.copytree(training.steps[2], third, dirs_exist_ok=True)
    follow()

    names = ["none", first.name, second.name, third.name]
    assert [(cell.name, cell.state) for cell in read_status(folder).cells] == [(name, "finished") for name in names]
    assert predictions(folder) == {name: training.alone[f"{name},unseen"] for name in names}
    assert [path.parent.parent.name for path in folder.rglob("scores.csv")] == ["previous"]
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_a_queued_sweep_outlives_the_checkpoints_that_training_deletes(training, tmp_path, launcher):
    done, kept, lost = (shutil.copytree(step, tmp_path / "ckpt" / step.name) for step in training.steps)
    common = training.common | {"data_path": training.sets[1], "base_output_dir": tmp_path, "resume": True}
    avlm.run(**common, vary={"adapter_path": [done]})
    job = job_of(**common, vary={"adapter_path": [done, kept, lost]}).model_copy(update={"was_checked": True})
    shutil.rmtree(done)
    shutil.rmtree(lost)
    assert launcher.start(job, 2).finish() == [0, 0]
    assert [cell.state for cell in read_status(job.folder).cells] == ["finished", "finished", "failed"]
    assert [bool(cell.error) for cell in SweepInfo.find(job.folder).cells] == [False, False, True]


def test_the_base_is_shown_what_the_adapters_are_shown(training, sweep, tmp_path):
    steps = [shutil.copytree(step, tmp_path / "ckpt" / step.name) for step in training.steps[:2]]
    for step in steps:
        (step / "config.yaml").write_text("dataset: {video_sample_fps: 6}")
        (step / "processor_config.json").write_text(json.dumps({"image_processor": {"video_target_num_patches": 64}}))
    run = partial(sweep, vary={"adapter_path": ["none", *steps]}, data_path=training.sets[1])

    def shown(lines):
        return [(row["frame_indices"], row["prompt_tokens"]) for row in map(json.loads, lines.splitlines())]

    found = predictions(run().predictions)
    assert shown(found["none"]) == shown(found[steps[0].name]) != shown(training.alone["none,unseen"])
    (steps[0] / "config.yaml").write_text("dataset: {video_sample_fps: 3}")
    with pytest.raises(avlm.RefusedError, match=r"none: .* differ in that \(video_fps 3.0.* Set shown_like"):
        run()
    found = predictions(run(shown_like=steps[0]).predictions)
    assert shown(found["none"]) == shown(found[steps[0].name]) != shown(found[steps[1].name])


def test_runs_and_sweeps_of_one_name_replace_each_other_and_never_mix(training, sweep, tmp_path):
    one = partial(sweep, vary=None, data_path=training.sets[1])
    many = partial(sweep, vary={"adapter_path": training.steps[:1]}, data_path=training.sets[1])
    folder = one().predictions.parent
    with pytest.raises(avlm.RefusedError, match="it holds a single run"):
        many(resume=True)
    (cell,) = many().cells
    assert not (folder / "predictions.jsonl").exists()
    for changed, message in [
        (one, "it holds a sweep"),
        (partial(many, video_fps=5), f"{cell}: can't resume .* video_fps was 2.0"),
        (partial(many, vary={"video_fps": [2]}), "it varied adapter_path, and this varies video_fps"),
    ]:
        with pytest.raises(avlm.RefusedError, match=message):
            changed(resume=True)
    alone = one(adapter_path=training.steps[0], inference_name=f"infer/{cell}", resume=True)
    assert len(RunInfo.read(alone.predictions.parent).attempts) == 2
    one()
    assert (SweepInfo.find(folder), predictions(folder)) == (None, {})
    assert len(read_rows(*folder.glob(f"previous/*/{cell}/predictions.jsonl"))) == 4
