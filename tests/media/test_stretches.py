"""A stretch gives what its lossless cut gives, and only the stretch is read."""

import struct
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest

from avlm.errors import RowError
from avlm.media import recording, stretch_sound, stretch_video
from avlm.media.frame_rule import FrameRule
from avlm.media.paths import MediaRef
from avlm.media.reader import read_clip
from tests.media.test_kinds_of_clip import numbers
from tests.media.test_other_media import BLIND, assert_fails, read
from tests.media.test_reader import TWO_FPS, remux
from tests.support.cuts import write_cut, write_sound
from tests.support.inputs import numbered_frame, write_clip, write_clip_with_a_wiped_end, write_timed_clip

NTSC = Fraction(30000, 1001)
CLOSED = "keyint=24:bframes=3:b-adapt=0:scenecut=0"
OPEN = f"{CLOSED}:open-gop=1"
EXACT_AAC = {"aac_pns": "0", "aac_coder": "fast"}
NOISE = np.random.default_rng(0).normal(0, 0.1, (2, 8 * 48000)).astype("f4")
SCENE = np.random.default_rng(0).integers(0, 256, (8, 300, 3), np.uint8).repeat(4, 0).repeat(4, 1)


def write(path, x264=CLOSED, fps=25, ticks=None, codec="aac", rate=48000, late=(0, 0), gap=0, vcodec="libx264"):
    """Six seconds of a pan with noise. The pictures and the sound are each `late`, and the sound has a `gap` midway."""
    with av.open(str(path), "w") as container:
        options = {"x264-params": x264} if vcodec == "libx264" else {"x265-params": f"{x264}:log-level=none"}
        video = container.add_stream(vcodec, fps, {"preset": "veryfast", **options}, width=160, height=48)
        audio = container.add_stream(codec, rate, EXACT_AAC if codec == "aac" else None, layout="stereo")
        packets = []
        for tick in ticks or range(round(6 * fps)):
            picture = numbered_frame(tick)
            picture[16:] = SCENE[:, 2 * tick :][:, :160]
            frame = av.VideoFrame.from_ndarray(picture)
            frame.pts, frame.time_base = tick, 1 / Fraction(fps)
            packets += video.encode(frame)
        for start in range(0, 6 * rate, rate // 20):
            sound = av.AudioFrame.from_ndarray(NOISE[:, start : start + rate // 20].copy(), "fltp", "stereo")
            sound.sample_rate, sound.pts = rate, start
            packets += audio.encode(sound)
        packets += video.encode(None) + audio.encode(None)
        for packet in packets:
            is_sound = packet.stream is audio
            delay = late[is_sound] + (gap if is_sound and packet.pts * packet.time_base > 3 else 0)
            packet.pts += round(delay / packet.time_base)
            packet.dts += round(delay / packet.time_base)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


VARYING = [*range(50), *range(50, 150, 4)]
FILES = {
    "plain.mp4": {},
    "open ntsc.mov": {"x264": OPEN, "fps": NTSC, "rate": 44100},
    "open ntsc.mkv": {"x264": OPEN, "fps": NTSC, "rate": 44100},
    "open ntsc.ts": {"x264": OPEN, "fps": NTSC, "rate": 44100},
    "edit list.mp4": {"late": (-0.6, -0.6)},
    "offset.mp4": {"late": (100, 100)},
    "offset.mkv": {"late": (100, 100)},
    "late sound.mp4": {"late": (0, 1.5)},
    "late sound.mkv": {"late": (0, 1.5)},
    "late pictures.ts": {"late": (0.4, 0)},
    "gap.mkv": {"gap": 0.512},
    "gap.ts": {"gap": 0.512},
    "gap.mp4": {"gap": 0.512},
    "varying.mp4": {"ticks": VARYING},
    "varying.mkv": {"ticks": VARYING},
    "varying.ts": {"ticks": VARYING},
    "gradual refresh.mp4": {"x264": "keyint=20:intra-refresh=1"},
    "hevc.mp4": {"vcodec": "libx265", "x264": OPEN},
    "pcm.mov": {"codec": "pcm_s16le"},
    "pcm.mkv": {"codec": "pcm_s24le", "rate": 44100},
    "opus.mkv": {"codec": "libopus"},
    "mp3.mp4": {"codec": "mp3"},
}

EVERY_FRAME = replace(TWO_FPS, rule=FrameRule(0, 0))


@pytest.fixture(scope="module")
def match(tmp_path_factory):
    return write(tmp_path_factory.mktemp("match") / "match.mp4")


def assert_same(clip, expected):
    assert (clip.frame_indices, clip.ticks) == (expected.frame_indices, expected.ticks)
    assert clip.fps == pytest.approx(expected.fps, rel=1e-12)
    assert np.array_equal(clip.frames, expected.frames)
    assert np.array_equal(clip.sound, expected.sound)


def assert_as_cut(path, start, end, **medium):
    cut = write_cut(path, path.with_name("cut.mkv"), start, end)
    assert_same(read(path, start=start, end=end, **medium), read(cut, **medium))


@pytest.mark.parametrize("name", FILES)
def test_a_stretch_equals_its_lossless_cut(tmp_path, name):
    path = write(tmp_path / name, **FILES[name])
    for start, end in [(4.4, None), (None, 1.3), (1.87, 3.71)]:
        assert_as_cut(path, start, end, fps=5)


@pytest.mark.parametrize(
    "name, codec",
    [
        ("a.wav", "pcm_s16le"),
        ("a.w64", "pcm_s16le"),
        ("a.aiff", "pcm_s16be"),
        ("a.flac", "flac"),
        ("a.mp3", "mp3"),
        ("a.aac", "aac"),
        ("a.m4a", "aac"),
        ("a.ogg", "libopus"),
    ],
)
def test_a_stretch_of_a_sound_file_equals_its_lossless_cut(tmp_path, name, codec):
    path = write_sound(tmp_path / name, NOISE[0, :200_000], codec, options=EXACT_AAC if codec == "aac" else None)
    for start, end in [(2.83, 3.71), (0.2, 1)]:
        assert_as_cut(path, start, end, kind="sound")
    assert_fails(path, r"outside the file, whose sound ends at 4\.[12]", kind="sound", start=50)


@pytest.mark.parametrize("name", ["a.mkv", "a.ts"])
def test_a_track_that_is_stored_after_the_pictures_and_ends_before_them(tmp_path, name):
    with av.open(str(tmp_path / name), "w", options={"max_interleave_delta": "1"}) as container:
        video = container.add_stream("libx264", 5, {"g": "5"}, width=160, height=48)
        audio = container.add_stream("aac", 48000, EXACT_AAC, layout="mono")
        for number in range(60):
            container.mux(video.encode(av.VideoFrame.from_ndarray(numbered_frame(number))))
        sound = av.AudioFrame.from_ndarray(NOISE[:1, : 6 * 48000].copy(), "fltp", "mono")
        sound.sample_rate, sound.pts = 48000, 0
        container.mux(video.encode(None) + audio.encode(sound) + audio.encode(None))
    for start in (3, 5, 9):
        assert_as_cut(tmp_path / name, start, start + 2)


def test_sound_that_the_decoder_makes_up_does_not_depend_on_earlier_stretches(tmp_path):
    path = write_sound(tmp_path / "a.m4a", NOISE[0, :200_000], "aac", options={"b": "24k", "aac_pns": "1"})
    first, again = (read(path, kind="sound", start=2, end=3).sound for _ in range(2))
    assert np.array_equal(first, again)


def test_a_stretch_includes_its_start_and_not_its_end(match):
    clip = read(match, EVERY_FRAME, start=2.2, end=2.4)
    assert (numbers(clip), clip.frame_indices, len(clip.sound)) == ([*range(55, 60)], [*range(5)], 3200)
    assert numbers(read(match, start=2.19, end=2.21)) == [55]
    assert_same(read(match, start=0), read(match))


def test_an_end_may_overshoot_a_little(match):
    assert_same(read(match, start=4, end=8), read(match, start=4))


@pytest.mark.parametrize("options", [TWO_FPS, BLIND])
@pytest.mark.parametrize("start, end", [(6, None), (4, 8.1), (70, 80), (1e300, None)])
def test_a_stretch_outside_the_file_fails_with_its_length(match, options, start, end):
    assert_fails(match, "is outside the file, whose video ends at 6 s", options, start=start, end=end)


def test_a_stretch_that_cannot_be_read_fails_by_name(match, tmp_path):
    assert_fails(match, "end after it starts", start=3, end=3)
    assert_fails(match, "no frame begins in the stretch from 1.01 s to 1.02 s", start=1.01, end=1.02)
    assert_fails(match, "set video_decoder: pyav", replace(TWO_FPS, decoder="decord"), start=1)
    assert_fails(write_clip(tmp_path / "a.avi"), r"its format \(avi\) is unsupported", start=1)
    (tmp_path / "joined.ts").write_bytes(2 * write_clip(tmp_path / "a.ts").read_bytes())
    assert_fails(tmp_path / "joined.ts", "its clock jumps or starts again", start=1)


def test_damage_fails_only_the_stretches_that_it_is_in(tmp_path):
    path = write_clip_with_a_wiped_end(tmp_path / "clip.mp4")
    with pytest.raises(RowError, match="damaged"):
        read(path, start=8)
    assert numbers(read(path, start=2, end=3)) == [20, 29]


def test_the_limit_on_sound_is_the_stretchs(match, monkeypatch):
    options = replace(TWO_FPS, seconds_in_context=2)
    assert len(read(match, options, start=3, end=5).sound) == 32000
    monkeypatch.delattr(stretch_sound, "_decode")
    assert_fails(match, "longer than the 2 seconds", options, start=3)


def test_without_pictures_a_stretch_keeps_its_sound(match, monkeypatch):
    heard = read(match, start=2, end=3).sound
    monkeypatch.delattr(stretch_video, "list_stretch")
    assert np.array_equal(read(match, BLIND, start=2, end=3).sound, heard)


def test_a_file_that_is_written_again_is_opened_again(tmp_path):
    for first in (0, 40):
        path = write_timed_clip(tmp_path / "a.mkv", range(first, first + 20 + first), 10)
        assert numbers(read(path, start=1, end=2)) == [first + 10, first + 19]


def test_a_turned_file_and_files_without_an_index(tmp_path):
    whole = write_timed_clip(tmp_path / "turned.mov", range(60), 10, options={"g": "10"}, rotation=90)
    fragments = remux(whole, tmp_path / "fragments.mp4", movflags="frag_keyframe+empty_moov")
    for path in (whole, fragments, remux(whole, tmp_path / "live.mkv", live="1")):
        for start in (45, 0, 20):
            assert numbers(read(path, start=start / 10, end=start / 10 + 1)) == [start, start + 9]


def test_a_broadcast_that_begins_between_key_frames_or_whose_clock_wraps(tmp_path):
    whole = write_clip(tmp_path / "whole.ts", frames=80, options={"x264-params": OPEN})
    (late := tmp_path / "late.ts").write_bytes(whole.read_bytes()[188 * 15 :])
    assert_same(read(late, EVERY_FRAME, start=0), read(late, EVERY_FRAME))
    assert numbers(read(late, start=0))[0] == 24
    wrapping = remux(whole, tmp_path / "wrapping.ts", shift=4 - Fraction(2**33, 90000))
    for start in (60, 35, 10):
        assert numbers(read(wrapping, start=start / 10, end=start / 10 + 1)) == [start, start + 9]


def write_edited(path, parts):
    """Ten seconds, with an edit list that shows these starts and lengths."""
    data = bytearray(write_clip(path, frames=100, sound=False, options={"x264-params": CLOSED}).read_bytes())
    place = data.rindex(b"elst") + 8
    _, _, delay, rate = struct.unpack_from(">4I", data, place)
    entries = (struct.pack(">3I", 1000 * length, delay + 10240 * start, rate) for start, length in parts)
    data[place : place + 16] = len(parts).to_bytes(4) + b"".join(entries)
    for at in (data.rindex(box) - 4 for box in (b"moov", b"trak", b"edts", b"elst")):
        struct.pack_into(">I", data, at, int.from_bytes(data[at : at + 4]) + 12 * (len(parts) - 1))
    path.write_bytes(data)
    return path


def test_what_an_edit_list_hides_is_not_in_the_file(tmp_path):
    path = write_edited(tmp_path / "trimmed.mp4", [(1, 3)])
    assert numbers(read(path, EVERY_FRAME, start=2, end=4)) == [*range(30, 40)]
    for start in (3, 4, 50):
        assert_fails(path, "whose video ends at 3 s", start=start)
    assert_fails(write_edited(tmp_path / "spliced.mp4", [(0, 3), (6, 4)]), "edit list of several parts", start=2.5)


@pytest.mark.parametrize("name", ["long.mp4", "long.mkv", "long.ts"])
def test_a_later_stretch_opens_nothing_and_reads_little(tmp_path, name, monkeypatch):
    path = write_timed_clip(tmp_path / name, range(1000), 25, options={"g": "20", "preset": "ultrafast"})
    read(path, start=1, end=2)
    monkeypatch.delattr(recording, "open_container")
    times, span = [], recording.Recording.span
    monkeypatch.setattr(recording.Recording, "span", lambda *args: times.append(span(*args)[0]) or span(*args))

    assert numbers(read_clip(str(path), TWO_FPS.showing(MediaRef("", start=20, end=21)))) == [500, 524]
    assert 17 < min(times) < max(times) < 25
