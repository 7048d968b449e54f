"""Stretches and frames, from the eval file through the real driver to the logits."""

import numpy as np
import pytest
from PIL import Image

import avlm
from avlm.families.omni import resident
from avlm.media.clip import Clip, MediaOptions
from avlm.media.frame_rule import FrameRule
from avlm.media.reader import read_clip
from avlm.runs.info import RunInfo
from tests.media.test_stretches import write
from tests.support.cuts import write_cut
from tests.support.inputs import hf_row, noise_clip, read_rows, write_rows
from tests.support.tiny_omni import make_model, stock_inputs, stock_logits

QUESTION = "Who serves?"


@pytest.fixture
def assert_answers_as_stock_on(job, processor, monkeypatch):
    steps, runner = {}, resident.PackedRunner

    def observe(key, logits):
        index, _ = key
        steps.setdefault(index, []).append(logits.clone())

    def check(clips):
        records = read_rows(avlm.run(**job).predictions)
        for index, (record, clip) in enumerate(zip(records, clips, strict=True)):
            logits = np.stack(steps[index][: record["generated_tokens"]])
            inputs = stock_inputs(processor, clip, QUESTION)
            gap = np.abs(stock_logits(make_model(), inputs, logits.argmax(1).tolist()).numpy() - logits).max()
            print(f"largest gap between logits: {gap:.1e}")
            assert gap < 1e-4
            assert record["frame_indices"] == clip.frame_indices

    monkeypatch.setattr(resident, "PackedRunner", lambda *parts: runner(*parts[:-1], observe))
    return check


def test_a_stretch_gives_the_logits_of_its_lossless_cut(job, tmp_path, assert_answers_as_stock_on):
    match = write(tmp_path / "match.mp4", "keyint=25:scenecut=0:bframes=3")
    stretches = [(0, 1.5), (2, 4), (2.37, 4.9), (4.5, 6)]  # there is a key frame each second
    job["data_path"] = tmp_path / "points.csv"
    lines = [f"match.mp4,0:00:{start:05.2f},{end},{QUESTION}" for start, end in stretches]
    job["data_path"].write_text("\n".join(["video,start_time,end_time,question", *lines]))
    cuts = [write_cut(match, tmp_path / f"{start}.mkv", start, end) for start, end in stretches]
    assert_answers_as_stock_on(
        [read_clip(str(cut), MediaOptions(FrameRule(2, 128), sampling_rate=16000)) for cut in cuts]
    )


def test_a_list_or_folder_of_frames_gives_the_logits_of_those_frames(job, tmp_path, assert_answers_as_stock_on):
    frames, names = noise_clip(0, frames=3).frames, [f"frames/{number}.png" for number in (8, 9, 10)]
    (tmp_path / "frames").mkdir()
    for name, frame in zip(names, frames, strict=True):
        Image.fromarray(frame).save(tmp_path / name)
    asked = {"messages": [{"role": "user", "content": QUESTION}]}
    write_rows(job["data_path"], [asked | {"video": "frames"}, asked | {"video": names[::-1]}])
    assert_answers_as_stock_on([Clip(frames, [0, 1, 2], 2), Clip(frames[::-1].copy(), [0, 1, 2], 2)])


def timed_rows(job, *times):
    write_rows(job["data_path"], [hf_row("2.mp4", "?", start_time=start, end_time=end) for start, end in times])


def test_conversations_whose_times_may_be_stretches_are_refused_until_trim_is_set(job):
    timed_rows(job, (0, 1), ("0:01", 2), (900, 910))
    with pytest.raises(avlm.RefusedError, match=r"from 0 s to 1 s and .* from 1 s to 2 s. Set trim: true"):
        avlm.run(**job)
    whole, trimmed = (read_rows(avlm.run(**job, trim=trim).predictions) for trim in (False, True))
    assert [len(record["frame_indices"]) for record in whole] == [4, 4, 4]
    assert [len(record["frame_indices"]) for record in trimmed[:2]] == [2, 2]
    assert "outside the file" in trimmed[2]["error"]


@pytest.mark.parametrize(
    "times", [[(0, 1), ("0:00", "1.0"), (None, None)], [(0, 1), (900, 910), (920, 930)], [(0, 1), ("late", [2])]]
)
def test_times_that_are_alike_or_lie_outside_the_clip_stay_labels(job, times):
    timed_rows(job, *times)
    assert {len(record["frame_indices"]) for record in read_rows(avlm.run(**job).predictions)} == {4}


def test_a_run_says_that_rows_have_frame_settings_of_their_own_and_which_of_their_files_is_missing(job):
    turns = [{"role": "user", "content": "<video><video>Which?"}]
    write_rows(job["data_path"], [hf_row("2.mp4", "?", fps=5), {"videos": ["0.mp4", "gone.mp4"], "messages": turns}])
    folder = avlm.run(**job).predictions.parent
    settings, missing = (warning.message for warning in RunInfo.read(folder).warnings)
    assert "frame settings of 1 row" in settings
    assert missing.endswith("gone.mp4")
    assert len(read_rows(folder / "predictions.jsonl")[0]["frame_indices"]) == 10


def test_a_record_has_the_frames_of_a_video_that_follows_sound(job):
    parts = [{"type": "audio", "path": "0.mp4"}, {"type": "video", "path": "2.mp4"}, {"type": "text", "text": "?"}]
    write_rows(job["data_path"], [{"messages": [{"role": "user", "content": parts}]}])
    [record] = read_rows(avlm.run(**job).predictions)
    assert (record["media"][0]["kind"], len(record["frame_indices"])) == ("sound", 4)
