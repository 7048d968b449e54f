"""The sound track and the times that training gave the model, and the clips that format 1 showed otherwise."""

import shutil
import subprocess

import av
import numpy as np
import pytest

from avlm.media.clip import MediaOptions
from avlm.media.format_1 import was_shown_otherwise
from avlm.media.frame_rule import FrameRule
from avlm.media.reader import read_clip
from tests.media.test_kinds_of_clip import read
from tests.media.test_reader import TWO_FPS
from tests.support.inputs import frame_rule, numbered_frame, tone, write_clip, write_timed_clip

FIRST, SECOND = 300, 900  # each track's pitch


def write_two_tracks(path, flags, layouts):
    """The second track has the higher bit rate, which FFmpeg's library prefers."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", 10, width=160, height=48)
        tracks = [container.add_stream("aac", 48000, layout=layout) for layout in layouts]
        for track, flag, bit_rate in zip(tracks, flags, (16_000, 128_000), strict=True):
            track.disposition, track.bit_rate = av.stream.Disposition.default.value if flag else 0, bit_rate
        for number in range(10):
            container.mux(video.encode(av.VideoFrame.from_ndarray(numbered_frame(number))))
        for track, pitch in zip(tracks, (FIRST, SECOND), strict=True):
            samples = np.tile(tone(1, pitch), (track.channels, 1)).astype("f4")
            sound = av.AudioFrame.from_ndarray(samples, "fltp", track.layout.name)
            sound.sample_rate, sound.pts = 48000, 0
            container.mux(track.encode(sound))
        container.mux([packet for stream in container.streams for packet in stream.encode(None)])
    return path


def pitch_of(sound):
    return 2 * np.abs(np.fft.rfft(sound[:8000])).argmax()


TRACKS = [
    ((True, True), ("mono", "mono"), FIRST),
    ((True, True), ("stereo", "mono"), FIRST),
    ((True, True), ("mono", "stereo"), SECOND),
    ((True, False), ("mono", "stereo"), FIRST),
    ((False, True), ("stereo", "mono"), SECOND),
]


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
@pytest.mark.parametrize("flags, layouts, heard", TRACKS)
def test_the_track_goes_by_the_default_flag_then_channels_then_order(tmp_path, name, flags, layouts, heard):
    assert pitch_of(read(write_two_tracks(tmp_path / name, flags, layouts)).sound) == heard


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg command")
@pytest.mark.parametrize("flags, layouts, heard", TRACKS)
def test_ffmpegs_command_line_takes_the_same_track(tmp_path, flags, layouts, heard):
    path = write_two_tracks(tmp_path / "clip.mp4", flags, layouts)
    command = ["ffmpeg", "-nostdin", "-i", path, "-vn", "-ac", "1", "-ar", "16000", "-f", "s16le", "-"]
    assert pitch_of(np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, np.int16)) == heard


@pytest.mark.parametrize("name, frames", [("cut.mp4", 74), ("cut.mkv", 74), ("short.mkv", 26)])
def test_a_gap_of_two_frames_before_a_cuts_last_leaves_the_times_as_in_training(tmp_path, name, frames):
    path = write_timed_clip(tmp_path / name, [*range(frames - 1), frames + 1], 24)
    with av.open(str(path)) as container:
        rate = float(container.streams.video[0].average_rate)  # what decord reports
    clip = read(path)
    assert (clip.steady_indices, clip.fps) == (FrameRule(2, 128).indices(frames, rate), rate)
    assert was_shown_otherwise(str(path), TWO_FPS)
    assert not was_shown_otherwise(str(path), MediaOptions(frame_rule(2, 128, "legacy")))


@pytest.mark.parametrize("late, told", [(5, 199), (7, 206)])
def test_true_times_are_told_for_an_error_above_a_quarter_of_a_second(tmp_path, late, told):
    path = write_timed_clip(tmp_path / "clip.mkv", [*range(199), 199 + late], 24)
    clip = read(path)
    assert (clip.steady_indices[-1], clip.fps) == (told, 24)
    assert was_shown_otherwise(str(path), TWO_FPS) == (told == 199)


def test_decord_is_told_the_same_times(tmp_path):
    pytest.importorskip("decord")
    path = str(write_timed_clip(tmp_path / "cut.mkv", [*range(73), 75], 24))
    options = MediaOptions(FrameRule(2, 128), "decord")
    assert read_clip(path, options).steady_indices == [0, 15, 29, 44, 58, 73]
    assert was_shown_otherwise(path, options)


def test_format_1_heard_another_track_only_where_the_two_rules_differ(tmp_path):
    both = str(write_two_tracks(tmp_path / "both.mp4", (True, True), ("mono", "mono")))
    assert was_shown_otherwise(both, TWO_FPS)
    assert not was_shown_otherwise(both, MediaOptions(FrameRule(2, 128)))
    flagged = write_two_tracks(tmp_path / "flagged.mp4", (True, False), ("mono", "mono"))
    for path in (flagged, write_clip(tmp_path / "one.mp4"), write_clip(tmp_path / "silent.mp4", sound=False)):
        assert not was_shown_otherwise(str(path), TWO_FPS)
