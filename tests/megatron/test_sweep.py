"""Sweeps on engine megatron, which loads once for each adapter, in the same processes."""

import gc
import weakref
from contextlib import contextmanager

import pytest

from avlm.runs.sweep import SweepInfo
from tests.megatron.conftest import BASE
from tests.megatron.runs import EP, TOLERANCE, TP, LogitsFiles, Run, largest_gap
from tests.support.inputs import read_rows

ADAPTERS = ["b08_dist_loraall_tp2ep2etp1", None, "b08_dist_loraexp_tp1ep2etp1"]


class Cell(Run):
    @property
    def records(self):
        return read_rows(self.folder / "predictions.jsonl")


def cells_of(sweep):
    folder = sweep.folder / "infer"
    return [Cell(folder / cell.name, {}) for cell in SweepInfo.find(folder).cells]


def record_in_each_cell_and_hold_one_model():
    from avlm.driver.holder import ModelHolder
    from avlm.families.omni.bridge import model

    turn, build, weights = ModelHolder.turn, model.build_model, []

    @contextmanager
    def observed_turn(holder, run):
        with turn(holder, run) as engine:
            engine._observer = LogitsFiles(run.folder)
            yield engine

    def build_alone(*arguments):
        assert not any(weight() is not None for weight in weights), "the last model is still in memory"
        built = build(*arguments)
        weights.extend(map(weakref.ref, built.parameters()))
        return built

    gc.disable()  # the driver must not rely on a collection that happens to come
    ModelHolder.turn, model.build_model = observed_turn, build_alone


@pytest.mark.parametrize(("ranks", "split"), [(1, {}), (2, {TP: 2, EP: 2})])
def test_each_adapter_answers_as_on_the_fast_engine(new_run, tiny, ranks, split):
    vary = {"adapter_path": [tiny / "megatron" / name if name else "none" for name in ADAPTERS]}
    sweep = new_run("sweep", max_inference_samples=3, vary=vary)
    sweep.on_megatron(ranks, prepare=record_in_each_cell_and_hold_one_model, **split)

    assert len(sweep.noted("weights", rank=ranks - 1)) == len(ADAPTERS)
    for name, cell in zip(ADAPTERS, cells_of(sweep), strict=True):
        fast = new_run(f"fast {name}", BASE, name, max_inference_samples=3).on_the_fast_engine()
        assert largest_gap(cell, fast) < TOLERANCE


def test_the_audio_towers_scale_changes_on_one_load(new_run):
    sweep = new_run("sweep", max_inference_samples=1, vary={"audio_scale_input": [True, False]})
    sweep.on_megatron(2, prepare=record_in_each_cell_and_hold_one_model, **{TP: 2})

    assert len(sweep.noted("weights")) == 1
    for value, cell in zip((True, False), cells_of(sweep), strict=True):
        fast = new_run(f"fast {value}", max_inference_samples=1, audio_scale_input=value).on_the_fast_engine()
        assert largest_gap(cell, fast) < TOLERANCE
