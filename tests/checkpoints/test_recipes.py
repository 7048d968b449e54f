"""The frame settings that training recorded."""

import shutil

import pytest

from avlm.console import collect_warnings
from avlm.errors import RefusedError
from avlm.inference.common.models import find_family
from tests.checkpoints.helpers import export_spec, trained_settings
from tests.checkpoints.test_export import export
from tests.support.inputs import make_spec

RECIPE = """
validation_dataset: {video_sample_fps: 4, max_video_frames: 4}
dataset: {video_sample_fps: 0.5, max_video_frames: 32, task_encoder: {resize_to_512: true}}
"""
STOCK = (
    "dataloader: {collate_fn: {_target_: nemo_automodel.components.datasets.vlm.collate_fns.nemotron_omni_collate_fn}}"
)


@pytest.fixture
def recipe(native, tmp_path):
    shutil.copytree(native, tmp_path / "step/model/consolidated")
    (path := tmp_path / "step/config.yaml").write_text(RECIPE)
    return path


def frames(model_path, **values):
    """The three settings, and the warnings that bear on scores."""
    with collect_warnings() as warnings:
        settings, _ = trained_settings(model_path, **values)
    return (
        settings.view.video_fps,
        settings.view.max_video_frames,
        settings.view.resize,
        [w.message for w in warnings if w.affects_scores],
    )


@pytest.mark.parametrize("inner", ["", "model", "model/consolidated"])
def test_the_recorded_settings_are_the_defaults(recipe, inner):
    assert frames(recipe.parent / inner) == (0.5, 32, True, [])
    settings, sources = trained_settings(recipe.parent / inner)
    assert {settings.source(key) for key in ("video_fps", "max_video_frames", "resize")} == {str(recipe)}
    assert find_family(settings).as_trained(settings, sources) == settings


def test_a_set_value_wins_and_is_warned_of_if_it_differs(recipe):
    warning = f"video_fps 2.0 (from test), but the model was trained with 0.5, as {recipe} says"
    assert frames(recipe.parent, video_fps=2, max_video_frames=32) == (2, 32, True, [warning])


def test_a_format_1_run_keeps_its_settings(recipe):
    *values, warnings = frames(recipe.parent, continues_format_1=True)
    assert (values, len(warnings)) == ([2, 128, False], 3)
    recipe.write_text("dataset: [")
    assert frames(recipe.parent, continues_format_1=True)[:3] == (2, 128, False)


def test_the_adapters_recipe_counts_if_it_records_any(recipe, adapter):
    values = {"adapter_path": adapter, "allow_adapter_on_sft": True}
    assert frames(recipe.parent, **values) == (0.5, 32, True, [])
    (adapter.parent / "config.yaml").write_text("dataset: {video_sample_fps: 1}")
    assert frames(recipe.parent, **values) == (1, 128, False, [])


@pytest.mark.parametrize(
    "text, expected",
    [
        ("datasets: [{video_sample_fps: 1}, {video_sample_fps: 1.0}]", (1, 128)),
        ("dataset: {video_sample_fps: null, max_video_frames: -1}", (2, -1)),
        (STOCK, (0, 8)),
        (f"{STOCK}\ndataset: {{video_sample_fps: 1}}", (1, 128)),
    ],
)
def test_other_ways_to_record_them(recipe, text, expected):
    recipe.write_text(text)
    assert frames(recipe.parent)[:2] == expected


@pytest.mark.parametrize(
    "text, message",
    [
        ("dataset: {video_sample_fps: '${oc.env:FPS}'}", "oc.env:FPS.* for video_fps"),
        ("dataset: {video_sample_fps: -1}", "'-1' for video_fps"),
        ("dataset: {video_sample_fps: nan}", "'nan' for video_fps"),
        ("datasets: [{video_sample_fps: 1}, {video_sample_fps: 4}]", "several values for video_fps: 1.0, 4.0"),
        ("dataset: [", "not valid YAML"),
    ],
)
def test_a_recipe_that_leaves_doubt_is_refused_until_the_key_is_set(recipe, text, message):
    recipe.write_text(text)
    with pytest.raises(RefusedError, match=f"(?s)config.yaml.*{message}.*or set video_fps"):
        frames(recipe.parent)
    *values, warnings = frames(recipe.parent, video_fps=3, max_video_frames=5, resize=False)
    assert values == [3, 5, False] and "can't be compared" in warnings[0]


def test_an_export_has_the_defaults_of_its_checkpoint(recipe, tmp_path):
    folder = export(tmp_path / "out", model_path=recipe.parent, video_fps=2)
    assert frames(folder) == frames(export(tmp_path / "again", model_path=folder)) == (0.5, 32, True, [])


def test_an_export_takes_a_frame_flag_only_to_settle_a_doubt(recipe, tmp_path):
    settings = make_spec(model_path=recipe.parent).with_value("video_fps", 3.0, "--set")
    with pytest.raises(RefusedError, match="no use for video_fps"):
        export_spec(settings, tmp_path / "out")
    recipe.write_text("dataset: {video_sample_fps: fast, max_video_frames: 32}")
    export_spec(settings, tmp_path / "out")
    assert frames(tmp_path / "out") == (3, 32, False, [])


@pytest.mark.parametrize(
    "encoder, expected",
    [
        ("video_fps: 0", (0, 6, False)),
        ("video_fps: 0.5", (0, 6, False)),
        ("video_fps: 1.5, temporal_video_resize_mode: processor", (1, 128, False)),
        ("video_fps: 1.0, temporal_video_resize_mode: fixed_512", (1, 128, True)),
        ("video_sample_fps: 0.5", (0.5, 128, False)),
    ],
)
def test_stock_bridge_rounds_its_rate_down_and_at_0_takes_a_fixed_number_of_frames(recipe, encoder, expected):
    recipe.write_text(f"dataset: {{task_encoder: {{video_nframes: 6, {encoder}}}}}")
    assert frames(recipe.parent) == (*expected, [])


def test_a_base_in_a_folder_called_model_was_not_trained_by_the_recipe_beside_it(native, tmp_path):
    base = shutil.copytree(native, tmp_path / "model")
    (tmp_path / "config.yaml").write_text("model: {_target_: nemo_automodel.NeMoAutoModelForImageTextToText}" + RECIPE)
    assert frames(base) == (2, 128, False, [])
    assert trained_settings(base)[0].weights.audio_scale_input is None


def test_a_runs_own_config_is_no_recipe(native, adapter):
    (adapter / "config.yaml").write_text(f"model_path: {native}\nvideo_fps: 4")
    assert frames(native, adapter_path=adapter) == (2, 128, False, [])


def test_another_tools_config_does_not_stop_a_base(own_copy):
    (own_copy / "config.yaml").write_text("size: !!python/tuple [1, 2]")
    assert frames(own_copy) == (2, 128, False, [])
