"""`processor_kwargs` changes what the model is shown, or is refused."""

from functools import cache

import pytest

from avlm.errors import RefusedError
from avlm.families.stock import loader
from avlm.families.stock.prompts import VlmPrompter
from tests.checkpoints.helpers import run_loader
from tests.engine.running import assert_each_is_a_load_of_its_own
from tests.support import tiny_vlms
from tests.support.inputs import make_spec, noise_clip
from tests.support.several_media import image, row_of, silent

CLIPS = [silent(noise_clip(1, frames=2, size=(112, 224))), image(2, size=(112, 224))]
SMALL = {"shortest_edge": 784, "longest_edge": 4096}


@cache
def tiny(kind):
    return getattr(tiny_vlms, f"make_{kind}")()


def tokens(kind, kwargs):
    """Of a prompt with the video, and of one with the image."""
    prompter = VlmPrompter(make_spec(model_name="hf_vlm", processor_kwargs=kwargs), *tiny(kind))
    return [len(prompter.for_clips(clip).prompt(row_of([[clip]], "Who?")).request.tokens) for clip in CLIPS]


@pytest.mark.parametrize(
    ("kind", "kwargs", "changes"),
    [
        ("qwen2_5_vl", {"max_pixels": 3136}, [-1, -1]),
        ("qwen2_5_vl", {"min_pixels": 50000, "max_pixels": 90000}, [1, 1]),
        ("qwen2_5_vl", {"videos_kwargs": {"max_pixels": 3136}}, [-1, 0]),
        ("qwen2_5_vl", {"do_normalize": True, "resample": 3, "cap_pixels_per_frame": True}, [0, 0]),
        ("qwen3_vl", {"size": SMALL}, [-1, -1]),
        ("qwen3_vl", {"videos_kwargs": {"size": SMALL}}, [-1, 0]),
        ("qwen3_vl", {"images_kwargs": {"max_pixels": 4096}}, [0, -1]),
        ("smolvlm", {"images_kwargs": {"size": {"longest_edge": 64}}}, [0, 1]),
    ],
)
def test_a_key_reaches_the_media_that_it_is_for(kind, kwargs, changes):
    pairs = zip(tokens(kind, kwargs), tokens(kind, None), strict=True)
    assert [(given > usual) - (given < usual) for given, usual in pairs] == changes


@pytest.mark.parametrize(
    ("kind", "kwargs", "cause"),
    [
        ("qwen3_vl", {"max_pixels": 4096}, r"videos_kwargs: \{size: .*longest_edge: N.*under images_kwargs"),
        ("qwen3_vl", {"videos_kwargs": {"max_pixels": 4096}}, r"videos_kwargs: \{size: "),
        ("qwen3_vl", {"size": {"longest_edge": 4096}}, "the processor fails with it.*shortest_edge"),
        ("qwen2_5_vl", {"max_pixels": 9000, "size": {"shortest_edge": 784, "longest_edge": 1568}}, "part of size"),
        ("qwen2_5_vl", {"max_pixels": 100, "images_kwargs": {"min_pixels": 9000}}, "min_pixels is above"),
        ("qwen2_5_vl", {"max_pixel": 3136}, "max_pixel changes nothing.*max_pixels"),
        ("qwen2_5_vl", {"images_kwargs": {"max_pixel": 3136}}, "max_pixel changes nothing"),
        ("qwen2_5_vl", {"do_center_crop": True, "crop_size": 28}, "crop.* changes nothing"),
        ("qwen2_5_vl", {"max_video_tokens": 4}, "max_video_tokens changes nothing"),
        ("qwen2_5_vl", {"max_pixels": "few"}, "the processor fails with it"),
        ("qwen2_5_vl", {"fps": 1}, "set video_fps"),
        ("qwen2_5_vl", {"videos_kwargs": {"num_frames": 4}}, "set max_video_frames"),
        ("qwen2_5_vl", {"truncation": True}, "truncation can't be set"),
        ("qwen2_5_vl", {"merge_size": 1}, "the model's weights fix it"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused_with_its_mend(kind, kwargs, cause):
    with pytest.raises(RefusedError, match=cause):
        tokens(kind, kwargs)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny_vlms.save(tmp_path_factory.mktemp("qwen"), *tiny("qwen2_5_vl"))


def test_the_refusal_comes_before_the_weights_are_read(saved, monkeypatch):
    monkeypatch.setattr(loader, "load_pretrained", lambda *_: pytest.fail("the weights were read"))
    with pytest.raises(RefusedError, match="do_pad changes nothing"):
        run_loader(saved, model_name="qwen_vl", processor_kwargs={"do_pad": True})


def test_nemotron_omni_refuses_them(saved):
    with pytest.raises(RefusedError, match=r"processor_kwargs.* needs model_name qwen_vl or hf_vlm"):
        run_loader(saved, processor_kwargs={"max_pixels": 3136})


def test_runs_with_other_keys_share_a_load(saved):
    runs = {"small": {"processor_kwargs": {"max_pixels": 1568}}, "usual": {}}
    running = assert_each_is_a_load_of_its_own(saved, runs, model_name="qwen_vl")
    assert running.engine.description.startswith("fast")
