"""A run's fingerprint is of the files that it loaded."""

import json
import os
import shutil
import time
from contextlib import closing, contextmanager
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import avlm
from avlm.checkpoints.fingerprint import _combine, _digests
from avlm.driver import team
from avlm.families.omni import loader as omni_loader
from avlm.runs import lock
from tests.checkpoints.helpers import IN_PROJ, load, low_rank, save_adapter
from tests.support import tiny_omni, tiny_vlms
from tests.support.forked_ranks import Launcher
from tests.support.inputs import make_spec, read_rows
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny_omni.save_native(tmp_path_factory.mktemp("other"), tiny_omni.make_model(seed=1))


@pytest.fixture
def job(job, native, tmp_path):
    return job | {"model_path": shutil.copytree(native, tmp_path / "models/model"), "max_inference_samples": 2}


def load_within(monkeypatch, change):
    real = omni_loader.load

    def load_changed(*arguments):
        with change():
            return real(*arguments)

    monkeypatch.setattr(omni_loader, "load", load_changed)


@contextmanager
def overwritten(model, other):
    shutil.copyfile(other / "model.safetensors", model / "model.safetensors")
    yield


@contextmanager
def overwritten_and_restored(model, other):
    path = model / "model.safetensors"
    content, status = path.read_bytes(), path.stat()
    with overwritten(model, other):
        yield
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextmanager
def half_written(model, other):
    os.truncate(model / "model.safetensors", 100)
    yield


@contextmanager
def folder_swapped_and_back(model, other, depth=0):
    folder = (model, *model.parents)[depth]
    away = folder.rename(folder.with_name("away"))
    shutil.copytree(other, model)
    yield
    shutil.rmtree(folder)
    away.rename(folder)


@contextmanager
def config_came_and_went(model, other):
    (model / "added_tokens.json").write_text("{}")
    yield
    (model / "added_tokens.json").unlink()


@contextmanager
def template_replaced(model, other):
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    yield


CHANGES = [
    overwritten,
    overwritten_and_restored,
    half_written,
    folder_swapped_and_back,
    partial(folder_swapped_and_back, depth=1),
    config_came_and_went,
    template_replaced,
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_during_the_load_is_refused_and_the_earlier_run_stays(job, other, monkeypatch, change):
    earlier = job["base_output_dir"] / "infer/predictions.jsonl"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("earlier")
    load_within(monkeypatch, partial(change, job["model_path"], other))
    with pytest.raises(avlm.RefusedError, match="changed while the model was loading"):
        avlm.run(**job)
    assert earlier.read_text() == "earlier"
    assert not (earlier.parent / "rank_results").exists()


def test_a_change_between_the_checks_and_the_fingerprint_is_refused(job, other, monkeypatch):
    """The run would have some files from before it and some from after, under the later ones' fingerprint."""
    hold = lock.hold

    def change_and_hold(folder):
        with overwritten(job["model_path"], other):
            return hold(folder)

    monkeypatch.setattr(lock, "hold", change_and_hold)
    with pytest.raises(avlm.RefusedError, match="changed while the model was loading"):
        avlm.run(**job)


def test_a_resume_refuses_an_adapter_that_is_replaced_during_the_load(job, tmp_path, monkeypatch):
    shape = load_file(job["model_path"] / "model.safetensors")[f"{IN_PROJ}.weight"].shape
    first, second = (save_adapter(tmp_path / f"lora{seed}", {IN_PROJ: low_rank(shape, seed=seed)}) for seed in (0, 1))
    (tmp_path / "1.mp4").rename(tmp_path / "away.mp4")
    journal = avlm.run(**job, adapter_path=first).predictions.parent / "rank_results/rank_0.jsonl"
    before = journal.read_bytes()
    (tmp_path / "away.mp4").rename(tmp_path / "1.mp4")

    @contextmanager
    def replaced():
        (second / "adapter_model.safetensors").replace(first / "adapter_model.safetensors")
        yield

    load_within(monkeypatch, replaced)
    with pytest.raises(avlm.RefusedError, match=r"adapter_model\.safetensors changed"):
        avlm.run(**job, adapter_path=first, resume=True)
    assert journal.read_bytes() == before


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def test_a_link_on_the_way_to_the_weights_may_not_move(job, native, other, tmp_path, monkeypatch):
    point(tmp_path / "best", native)
    point(job["model_path"] / "model.safetensors", tmp_path / "best/model.safetensors")

    @contextmanager
    def moved_and_back():
        point(tmp_path / "best", other)
        yield
        point(tmp_path / "best", native)

    load_within(monkeypatch, moved_and_back)
    with pytest.raises(avlm.RefusedError, match="best changed"):
        avlm.run(**job)


def test_training_may_go_on_beside_the_step_that_is_loaded(job, other, monkeypatch):
    model = job["model_path"]
    expected = read_rows(avlm.run(**job).predictions)
    point(model.parent / "LATEST", model)

    @contextmanager
    def next_step():
        point(model.parent / "LATEST", shutil.copytree(other, model.parent / "next"))
        (model / "notes.txt").write_text("the best so far")
        yield

    load_within(monkeypatch, next_step)
    assert read_rows(avlm.run(**job | {"model_path": model.parent}).predictions) == expected
    (model / "eval_results.json").write_text("{}")
    assert avlm.run(**job, resume=True).answered == 2


def change_late_on_rank_1(model, other, loaded):
    """Rank 1 meets the change only once rank 0 has its model, and has found the files as they were."""
    gather, real = team.Team.gather, omni_loader.load

    def load_late(*arguments):
        wait_until(loaded.exists)
        time.sleep(0.5)  # for a rank 0 that doesn't wait to show it
        with overwritten(model, other):
            return real(*arguments)

    if os.environ["RANK"] == "0":
        team.Team.gather = lambda *arguments: loaded.touch() or gather(*arguments)
    else:
        omni_loader.load = load_late


def test_a_change_that_one_rank_meets_is_refused_before_its_replica_begins(job, other, tmp_path):
    spec = make_spec(**job, tensor_model_parallel_size=2)
    prepare = partial(change_late_on_rank_1, job["model_path"], other, tmp_path / "loaded")
    with closing(Launcher()) as launcher:
        assert launcher.start(spec, 2, prepare).finish() == [2, 2]
    assert not (spec.run_dir / "run_info.json").exists()


def test_nothing_is_read_from_the_files_after_the_load(tmp_path):
    folder = tiny_vlms.save(tmp_path / "vlm", *tiny_vlms.make_smolvlm())
    model = load(folder, model_name="hf_vlm").model
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_run_of_format_1_resumes_beside_a_new_stray_and_takes_todays_fingerprint(job):
    model = job["model_path"]
    (model / "notes.txt").write_text("then")
    path = avlm.run(**job).predictions.with_name("run_info.json")
    info = json.loads(path.read_text())
    every_file = _combine(_digests(set(model.iterdir()), set(), None).values())
    path.write_text(
        json.dumps(info | {"format_version": 1, "fingerprints": info["fingerprints"] | {"weights": every_file}})
    )
    (model / "eval_results.json").write_text("{}")

    assert avlm.run(**job, resume=True).answered == 2
    assert json.loads(path.read_text())["fingerprints"]["weights"] == info["fingerprints"]["weights"] != every_file
