"""Images, sound alone, lists and folders of frames, a row's own frame settings, and clips without their pictures."""

import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from avlm.errors import RowError
from avlm.media import sources
from avlm.media.containers import length_of
from avlm.media.frame_rule import FrameRule
from avlm.media.paths import MediaRef, require_medium_file
from avlm.media.pool import DecodePool
from avlm.media.reader import decode_outline, read_clip, skim_outline
from tests.media.test_kinds_of_clip import numbers
from tests.media.test_reader import TWO_FPS
from tests.support.cuts import write_sound
from tests.support.inputs import numbered_frame, tone, write_clip

BLIND = replace(TWO_FPS, has_pictures=False)


def read(path, options=TWO_FPS, **medium):
    """Also proves that the preflight's quick look tells the same."""
    options = options.showing(MediaRef(str(path), **medium))
    clip, outline = read_clip(str(path), options), skim_outline(str(path), options)
    assert (list(outline.steady_indices), outline.fps, outline.kind) == (clip.steady_indices, clip.fps, clip.kind)
    assert outline.blank_clip().frames.shape == clip.frames.shape
    assert bool(outline.samples) == (clip.sound is not None)
    return clip


def assert_fails(path, cause, options=TWO_FPS, **medium):
    for reader in (decode_outline, skim_outline):
        with pytest.raises(RowError, match=cause):
            reader(str(path), options.showing(MediaRef(str(path), **medium)))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("video") / "clip.mp4", frames=40)


@pytest.fixture
def folder(tmp_path):
    for number in range(12):
        Image.fromarray(numbered_frame(number)).save(tmp_path / f"Frame{number}.{'PNG' if number % 2 else 'bmp'}")
    for name in ("._Frame1.PNG", ".DS_Store", "notes.txt"):
        (tmp_path / name).write_text("not a picture")
    return tmp_path


def test_an_image_is_known_by_its_content_and_set_upright(tmp_path, video):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(numbered_frame(5))).save(tmp_path / "photo", "JPEG", exif=exif)
    clip = read(tmp_path / "photo", kind="image")
    assert (clip.kind, numbers(clip), clip.sound) == ("image", [5], None)
    assert_fails(video, "none of JPEG", kind="image")
    assert_fails(tmp_path, "not a regular file", kind="image")
    assert_fails(tmp_path / "photo", "has no stretch", kind="image", end=1)


def test_sound_alone_is_a_sound_file_or_a_videos_track(tmp_path, video):
    track = read(video, kind="sound")
    assert (track.kind, len(track.frames)) == ("sound", 0)
    assert np.array_equal(track.sound, read(video).sound)
    sound = read(write_sound(tmp_path / "a.flac", tone(1, 700), "flac"), kind="sound").sound
    assert (len(sound), np.abs(np.fft.rfft(sound)).argmax()) == (16000, 700)
    assert read(video, replace(TWO_FPS, sampling_rate=None), kind="sound").sound is None


def test_sound_alone_that_has_none_fails(tmp_path):
    assert_fails(write_clip(tmp_path / "silent.mp4", sound=False), "no sound track", kind="sound")
    assert_fails(write_sound(tmp_path / "click.wav", tone(0.01), "pcm_s16le"), "too little to hear", kind="sound")


def test_frames_without_a_rate_are_all_shown_up_to_the_cap(folder):
    clip = read(folder, replace(TWO_FPS, rule=FrameRule(0.7, 128)))
    assert (numbers(clip), clip.frame_indices, clip.fps, clip.kind) == ([*range(12)], [*range(12)], 0.7, "video")
    assert numbers(read(folder, max_frames=3)) == [0, 6, 11]
    assert read(folder, fps=0, max_frames=3).fps == read(folder).fps  # as `nframes` gives it
    assert_fails(folder, "give sample_fps", start=1)


def test_frames_that_are_named_by_their_times_are_not_shown_out_of_order(tmp_path):
    for number, name in enumerate(["at 0.0", "at 0.5", "at 2.0", "at 10.5"]):
        Image.fromarray(numbered_frame(number)).save(tmp_path / f"{name}.png")
    assert numbers(read(tmp_path)) == [0, 1, 2, 3]
    Image.fromarray(numbered_frame(9)).save(tmp_path / "at 0.25.png")
    assert_fails(tmp_path, "at 0.5.png and at 0.25.png could come in either order")


def test_frames_with_a_rate_are_sampled_and_trimmed(folder, video):
    assert numbers(read(folder, frame_rate=6)) == [0, 4, 7, 11]
    clip = read(folder, frame_rate=3, start=2 / 3, end=3)
    assert (numbers(clip), clip.frame_indices, clip.fps) == ([2, 4, 6, 8], [0, 2, 4, 6], 3)
    assert numbers(read(folder, frame_rate=3, start=3, end=6)) == [9, 11]
    assert_fails(folder, "from 4 s to 5 s is outside the file, whose video ends at 4 s", frame_rate=3, start=4, end=5)
    assert_fails(folder, "no frame begins", frame_rate=3, start=0.1, end=0.2)
    assert_fails(video, "this is one file", frame_rate=3)


def test_a_list_keeps_its_order_and_takes_the_first_frames_size(folder):
    Image.fromarray(numbered_frame(99).repeat(2, 0).repeat(2, 1)).save(folder / "large.png")
    files = tuple(str(folder / name) for name in ("Frame3.PNG", "large.png", "Frame0.bmp", "Frame3.PNG"))
    assert numbers(read(files[0], frames=files)) == [3, 99, 0, 3]


def test_a_bad_frame_or_folder_is_named(folder):
    files = tuple(str(folder / name) for name in ("Frame0.bmp", "absent.png", "Frame2.bmp"))
    (folder / "empty").mkdir()
    for medium, cause in [
        (MediaRef(files[0], frames=files), r"absent\.png: No such file"),
        (MediaRef(str(folder / "empty")), "holds no frames"),
    ]:
        assert_fails(medium.path, cause, BLIND, frames=medium.frames)
        with pytest.raises(RowError, match=cause):
            require_medium_file(medium)
    require_medium_file(MediaRef(str(folder)))
    (folder / "Frame12.png").write_text("<html>")
    with pytest.raises(RowError, match=r"Frame12\.png: its content is unsupported"):
        read(folder)
    (folder / "frame03.jpg").touch()
    assert_fails(folder, "have one place in the order")


def test_a_rows_own_rate_and_cap_beat_the_runs(video):
    capped = replace(TWO_FPS, rule=FrameRule(2, 4))
    counts = [len(read(video, capped, **own).frames) for own in ({}, {"fps": 0.5}, {"max_frames": 6})]
    assert counts == [4, 2, 6]
    assert len(read(video, capped, fps=0, max_frames=30).frames) == 30


def test_without_pictures_none_is_decoded_and_the_sound_stays(video, folder, monkeypatch):
    heard = read(video).sound
    for name in ("list_packets", "read_still", "read_stills"):
        monkeypatch.delattr(sources, name)
    clips = [read(video, BLIND), read(folder, BLIND), read(folder / "Frame0.bmp", BLIND, kind="image")]
    assert [(len(clip.frames), clip.kind) for clip in clips] == [(0, "video"), (0, "video"), (0, "image")]
    assert np.array_equal(clips[0].sound, heard)
    assert_fails(folder / "absent.mp4", "No such file", BLIND)
    assert_fails(folder / "notes.txt", "not a video", replace(BLIND, sampling_rate=None))


def test_a_worker_is_told_the_medium_and_returns_a_clip_without_frames(video):
    with closing(DecodePool(1, timeout=60)) as pool:
        clip = pool.read(str(video), TWO_FPS.showing(MediaRef(str(video), "sound")))
    assert (clip.kind, len(clip.without_pictures().frames)) == ("sound", 0)
    assert np.array_equal(clip.sound, read(video).sound)


def test_a_length_is_told_only_for_a_file_that_has_one(video, folder):
    os.mkfifo(folder / "pipe.mp4")
    assert length_of(str(video)) == 4
    for name in ("", "absent.mp4", "notes.txt", "Frame0.bmp", "pipe.mp4", "a\0b"):
        assert length_of(f"{folder}/{name}") is None
