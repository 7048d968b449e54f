"""Clips as cameras, editors and broadcasts leave them. Each frame shows its own number."""

import socket
import struct
import unicodedata
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from avlm.errors import RowError
from avlm.media import video
from avlm.media.clip import MediaOptions
from avlm.media.frame_rule import FrameRule
from avlm.media.reader import decode_outline, read_clip, skim_outline
from tests.media.test_reader import TWO_FPS, remux
from tests.support.inputs import (
    frame_number,
    frame_rule,
    numbered_frame,
    tone,
    write_clip,
    write_clip_with_a_wiped_end,
    write_timed_clip,
)


def read(path, options=TWO_FPS):
    """Also proves that the preflight's quick look at the file tells the same."""
    clip, outline = read_clip(str(path), options), skim_outline(str(path), options)
    assert (list(outline.steady_indices), outline.fps) == (clip.steady_indices, clip.fps)
    assert outline.size == clip.frames.shape[1:3]
    assert bool(outline.samples) == (clip.sound is not None)
    return clip


def numbers(clip):
    return [frame_number(frame) for frame in clip.frames]


@pytest.mark.parametrize(
    "name, encoding",
    [
        ("av1.MP4", {"codec": "libsvtav1", "options": {"g": "10", "preset": "12"}, "size": (64, 160)}),
        ("av1.WebM", {"codec": "libsvtav1", "options": {"g": "10", "preset": "12"}, "size": (64, 160)}),
        ("ten-bit.Mkv", {"pix_fmt": "yuv420p10le"}),
        ("ten-bit.mov", {"codec": "libx265", "pix_fmt": "yuv420p10le", "options": {"x265-params": "log-level=none"}}),
        ("odd.webm", {"codec": "libvpx-vp9", "size": (47, 163), "options": {"cpu-used": "8"}}),
        ("odd.mp4", {"pix_fmt": "yuv444p", "size": (47, 163)}),
        ("mpeg4.AVI", {"codec": "mpeg4", "options": {"bf": "2"}}),
        ("mpeg2.TS", {"codec": "mpeg2video", "options": {"bf": "2"}}),
        ("camcorder.m2ts", {}),
    ],
)
def test_codecs_depths_and_sizes(tmp_path, name, encoding):
    clip = read(write_timed_clip(tmp_path / name, range(50), 25, **encoding))
    assert numbers(clip) == clip.frame_indices == clip.steady_indices == [0, 16, 33, 49]
    assert clip.frames.shape[1:3] == encoding.get("size", (48, 160))


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.ts", "clip.avi"])
@pytest.mark.parametrize("varies", [False, True])
def test_each_frames_time_is_its_pictures_under_a_cap_and_at_a_variable_rate(tmp_path, name, varies):
    ticks = [*range(200), *range(200, 601, 5)] if varies else range(600)
    path = write_timed_clip(tmp_path / name, ticks, 10, options={"bf": "0"} if name.endswith("avi") else None)
    clip = read(path, MediaOptions(FrameRule(2, 16)))

    assert len(clip.frames) == 16
    assert numbers(clip) == [ticks[index] for index in clip.frame_indices]
    assert np.array(clip.steady_indices) / clip.fps == pytest.approx(np.array(numbers(clip)) / 10, abs=0.11)
    assert clip.fps == pytest.approx(len(ticks) / 60, rel=0.02)
    legacy = read_clip(str(path), MediaOptions(frame_rule(2, 16, "legacy")))
    assert legacy.steady_indices == legacy.frame_indices


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_rotated_or_mirrored_clip_is_shown_upright(tmp_path, degrees, mirrored):
    clip = read(write_timed_clip(tmp_path / "phone.mov", range(20), 10, rotation=degrees, mirrored=mirrored))
    assert numbers(clip) == clip.frame_indices


def retime(source, target, change):
    with av.open(str(source)) as reader, av.open(str(target), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in (packet for packet in reader.demux() if packet.size):
            packet.pts = packet.dts = change(packet.pts)
            packet.stream = stream
            writer.mux(packet)
    return target


def test_a_repeated_time_and_a_jump_of_a_broadcasts_clock_spoil_no_other_time(tmp_path):
    ticks = [*range(30), *range(30, 200, 10)]
    source = write_timed_clip(tmp_path / "source.mkv", ticks, 10, options={"bf": "0"})
    repeated = retime(source, tmp_path / "repeated.mkv", lambda time: 400 if time == 500 else time)
    jumped = retime(source, tmp_path / "jumped.ts", lambda time: time + 60_000 * (time > 500))
    for path in (repeated, jumped):
        clip = read(path, MediaOptions(FrameRule(2, 4)))
        assert np.array(clip.steady_indices) / clip.fps == pytest.approx(np.array(numbers(clip)) / 10, abs=0.3)


def test_packets_that_give_no_picture_are_not_frames(tmp_path):
    options = {"bf": "2", "g": "12", "sc_threshold": "1000000000"}  # each group's first frames refer to the last group
    whole = write_timed_clip(tmp_path / "whole.avi", range(60), 10, "mpeg4", options)
    cut = remux(whole, tmp_path / "cut.avi", keep=lambda packet: packet.dts >= 10)
    clip = read_clip(str(cut), MediaOptions(FrameRule(0, 0)))
    assert numbers(clip) == list(range(12, 60))


def test_fragments_that_an_index_lists_must_all_be_there(tmp_path):
    whole = write_clip(tmp_path / "whole.mp4", frames=40, sound=False, options={"g": "10"})
    path = remux(whole, tmp_path / "dash.mp4", movflags="frag_keyframe+dash+global_sidx")
    assert read(path).frame_indices[-1] == 39
    path.write_bytes(path.read_bytes().rpartition(b"moof")[0][:-4])
    with pytest.raises(RowError, match="truncated"):
        read(path)


def test_of_several_streams_the_main_ones_are_used(tmp_path):
    with av.open(str(tmp_path / "clip.mkv"), "w") as container:
        small, main = (container.add_stream("libx264", 10, width=width, height=48) for width in (32, 160))
        aside, commentary = (container.add_stream("aac", 48000, layout="mono") for _ in range(2))
        small.disposition = aside.disposition = 0
        main.disposition = commentary.disposition = av.stream.Disposition.default.value
        for number in range(20):
            for stream in (small, main):
                container.mux(
                    stream.encode(av.VideoFrame.from_ndarray(numbered_frame(number)[:, : stream.width].copy()))
                )
        for stream, pitch in ((aside, 300), (commentary, 900)):
            sound = av.AudioFrame.from_ndarray(tone(2, pitch).astype("f4")[None], "fltp", "mono")
            sound.sample_rate, sound.pts = 48000, 0
            container.mux(stream.encode(sound))
        container.mux([packet for stream in container.streams for packet in stream.encode(None)])
    clip = read(tmp_path / "clip.mkv")
    assert numbers(clip) == clip.frame_indices
    assert np.abs(np.fft.rfft(clip.sound[:16000])).argmax() == 900


@pytest.mark.parametrize("frames, fps, kept", [(1, 30, 1), (9, 1, 9), (31, 1, 31), (6, 30, 1)])
def test_clips_with_fewer_frames_than_the_cap(tmp_path, frames, fps, kept):
    clip = read(write_clip(tmp_path / "clip.mp4", frames, fps, sound=False), MediaOptions(FrameRule(1, 32)))
    assert numbers(clip) == list(range(kept))


@pytest.mark.parametrize("layout, seconds, heard", [("5.1", 2, 2), ("stereo", 0.5, 0.5), ("mono", 0.01, None)])
def test_surround_short_and_inaudible_sound(tmp_path, layout, seconds, heard):
    sound = read(write_timed_clip(tmp_path / "clip.mp4", range(20), 10, sound=tone(seconds, 800), layout=layout)).sound
    assert (None if sound is None else round(len(sound) / 16000, 1)) == heard
    if heard:
        assert np.abs(np.fft.rfft(sound[:4000])).argmax() * 4 == 800


@pytest.mark.parametrize("params", ["keyint=20:scenecut=0", "keyint=20:scenecut=0:open-gop=1:bframes=3:b-adapt=0"])
def test_a_capture_that_begins_between_key_frames_starts_at_its_first_whole_picture(tmp_path, params):
    whole = write_clip(tmp_path / "whole.ts", frames=80, options={"x264-params": params}).read_bytes()
    (tmp_path / "late.ts").write_bytes(whole[len(whole) // 188 // 10 * 188 :])
    shown = numbers(read(tmp_path / "late.ts", MediaOptions(FrameRule(0, 0), sampling_rate=16000)))
    assert shown == list(range(20, 80))


@pytest.mark.parametrize("name", ["match.mp4", "match.mkv", "match.ts"])
def test_a_long_match_is_sampled_by_seeking(tmp_path, name, monkeypatch):
    path = write_clip(tmp_path / name, frames=1000, fps=25, sound=False, options={"g": "20", "preset": "veryfast"})
    passed, drop_while = [], video.dropwhile
    monkeypatch.setattr(
        video, "dropwhile", lambda test, items: drop_while(lambda p: passed.append(0) or test(p), items)
    )
    monkeypatch.delattr(video, "_by_counting")

    assert numbers(read(path, MediaOptions(FrameRule(2, 3)))) == [0, 500, 999]
    assert 0 < len(passed) < 200


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.avi", "clip.ts", "fragments.mp4"])
def test_a_truncated_file_is_never_taken_for_a_shorter_clip(tmp_path, name):
    path = write_clip(tmp_path / name.replace("fragments", "whole"), frames=100, options={"g": "10"})
    if name == "fragments.mp4":
        path = remux(path, tmp_path / name, movflags="frag_keyframe+empty_moov")
    whole = path.read_bytes()
    for kept in (0.3, 0.6, 0.9):
        path.write_bytes(whole[: int(len(whole) * kept) | 1])
        for reader in (read_clip, skim_outline):
            with pytest.raises(RowError, match="truncated"):
                reader(str(path), TWO_FPS)


def test_a_header_that_overstates_the_frames_gives_the_real_ones(tmp_path):
    path = write_clip(tmp_path / "clip.mp4", frames=300, fps=30, sound=False, options={"bf": "0"})
    data = bytearray(path.read_bytes())
    count = data.rindex(b"stts") + 12
    assert struct.unpack_from(">I", data, count) == (300,)
    struct.pack_into(">I", data, count, 431)
    path.write_bytes(data)
    clip = read(path)
    assert numbers(clip) == clip.frame_indices
    assert clip.frame_indices[-1] == 299


def test_damage_inside_a_frame_is_found_by_decoding(tmp_path):
    path = write_clip_with_a_wiped_end(tmp_path / "clip.mp4")
    with pytest.raises(RowError, match="damaged"):
        decode_outline(str(path), TWO_FPS)


@pytest.mark.parametrize("name", ["still.JPG", "still.jpeg", "still.bmp", "still.WebP", "still.tiff"])
def test_still_images(tmp_path, name):
    Image.fromarray(numbered_frame(5)).save(tmp_path / name)
    assert numbers(read(tmp_path / name)) == [5]


def test_a_turned_photo_sixteen_bits_and_an_animation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(numbered_frame(5))).save(tmp_path / "turned.jpg", exif=exif)
    assert numbers(read(tmp_path / "turned.jpg")) == [5]

    Image.fromarray(np.full((8, 8), 100 << 8, np.uint16)).save(tmp_path / "deep.png")
    assert (read(tmp_path / "deep.png").frames == 100).all()

    first, second = (Image.fromarray(numbered_frame(number)) for number in (1, 2))
    first.save(tmp_path / "moving.webp", save_all=True, append_images=[second])
    with pytest.raises(RowError, match="several pictures"):
        read(tmp_path / "moving.webp")


def test_accents_may_be_spelt_either_way(tmp_path):
    write_clip(tmp_path / "café" / unicodedata.normalize("NFD", "Müller.mp4"))
    for form in ("NFC", "NFD"):
        assert len(read(tmp_path / unicodedata.normalize(form, "café/Müller.mp4")).frames) == 4


def test_no_protocol_is_opened_by_a_path_or_a_playlist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "good.ts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        (tmp_path / "list.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{url}\n#EXT-X-ENDLIST\n")
        for path in (url, "concat:good.ts|good.ts", "file:good.ts", "list.m3u8"):
            with pytest.raises(RowError, match=r"No such file|not a video"):
                read_clip(path, TWO_FPS)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_an_ntsc_rate_is_steady_though_matroska_rounds_its_times(tmp_path):
    clip = read(write_clip(tmp_path / "clip.mkv", frames=200, fps=Fraction(30000, 1001), sound=False))
    assert (clip.ticks, clip.fps) == (None, pytest.approx(29.97, abs=0.001))
