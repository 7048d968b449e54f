"""A prompt that passes the tiny model's 4,096 tokens fails with the mend that helps."""

from dataclasses import replace

import av
import numpy as np
import pytest

import avlm
from avlm.errors import RowError
from avlm.media import audio, reader
from tests.media.test_reader import TWO_FPS
from tests.support.engines import omni_prompter
from tests.support.inputs import hf_row, noise_clip, numbered_frame, question_row, read_rows, write_rows
from tests.support.tiny_omni import make_model

TOO_LONG = "its sound is longer than the 328 seconds that fill the model's context; set include_audio: false"


def write_match(path, seconds_of_sound, seconds=90 * 60):
    """Two frames, and silence at a rate that keeps the file small."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", 1, {"bf": "0"}, width=160, height=48)
        track = container.add_stream("pcm_s16le", 500, layout="mono")
        for second in (0, seconds - 1):
            frame = av.VideoFrame.from_ndarray(numbered_frame(0))
            frame.pts = second
            container.mux(video.encode(frame))
        for second in range(0, seconds_of_sound, 10):
            sound = av.AudioFrame.from_ndarray(np.zeros((1, 5000), np.int16), "s16", "mono")
            sound.sample_rate, sound.pts = 500, 500 * second
            container.mux(track.encode(sound))
        container.mux(video.encode(None) + track.encode(None))
    return path


@pytest.mark.parametrize("name", ["match.mov", "match.mkv"])
@pytest.mark.parametrize("read", [reader.read_clip, reader.skim_outline])
def test_long_sound_fails_before_anything_is_decoded(tmp_path, monkeypatch, name, read):
    monkeypatch.delattr(audio, "_decode")
    monkeypatch.setitem(reader.DECODERS, "pyav", None)
    with pytest.raises(RowError, match=TOO_LONG):
        read(str(write_match(tmp_path / name, 90 * 60)), replace(TWO_FPS, seconds_in_context=327.68))


@pytest.mark.parametrize("read", [reader.decode_outline, reader.skim_outline])
def test_a_short_track_is_not_taken_to_be_as_long_as_the_pictures(tmp_path, read):
    path = write_match(tmp_path / "match.mkv", seconds_of_sound=20)
    assert read(str(path), replace(TWO_FPS, seconds_in_context=327.68)).samples == 20 * 16000


def test_run_and_check_name_the_sound_and_the_mend_works(check, job, tmp_path):
    write_rows(job["data_path"], [hf_row(write_match(tmp_path / "match.mkv", 90 * 60), "Who won?")])
    assert TOO_LONG in check().stdout
    assert TOO_LONG in read_rows(avlm.run(**job).predictions)[0]["error"]
    assert avlm.run(**job, include_audio=False).answered == 1


@pytest.mark.parametrize(
    "frames, seconds, letters, mend",
    [
        (40, 280, 5, "set include_audio: false"),
        (100, 60, 5, "lower max_video_frames"),
        (2, 1, 4096, "shorten the row's text"),
        (130, 1, 4096, "lower max_video_frames and shorten the row's text"),
    ],
)
def test_the_advice_is_for_the_part_that_is_to_blame(processor, frames, seconds, letters, mend):
    prompts = omni_prompter(make_model(), processor).for_clips(noise_clip(0, frames, seconds_of_sound=seconds))
    with pytest.raises(RowError, match=f"context is 4,096; {mend}$"):
        prompts.prompt(question_row(0, "x" * letters))
