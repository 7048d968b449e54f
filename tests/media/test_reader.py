"""Clips that show their own frame number prove which frames the model is given."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from avlm.errors import RowError
from avlm.media import video
from avlm.media.clip import MediaOptions
from avlm.media.frame_rule import FrameRule
from avlm.media.reader import read_clip
from tests.support.inputs import frame_number, numbered_frame, tone, write_clip, write_video

TWO_FPS = MediaOptions(FrameRule(2, 128), sampling_rate=16000)
ENCODINGS = {
    "h264.mp4": {"options": {"g": "25"}},
    "open-gop.mp4": {"options": {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}},
    "intra-refresh.mp4": {"options": {"x264-params": "keyint=20:intra-refresh=1"}},
    "H264 %d é.MOV": {},
    "h264.ts": {"options": {"g": "10"}},
    "h264.avi": {},
    "hevc.mkv": {"codec": "libx265", "options": {"x265-params": "keyint=16:log-level=none"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "10", "cpu-used": "8"}},
}


def all_frames(path):
    with av.open(f"file:{path}") as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def remux(source, target, keep=lambda packet: True, shift=0, **options):
    with av.open(str(source)) as reader, av.open(str(target), "w", options=options) as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in reader.demux(video=0):
            if packet.size and keep(packet):
                ticks = int(shift / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - ticks, packet.dts - ticks, stream
                writer.mux(packet)
    return target


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("fps", [1, 7])
def test_frames_are_the_ones_named_and_equal_a_full_decode(tmp_path, name, fps):
    path = write_clip(tmp_path / name, frames=90, fps=30, sound=False, **ENCODINGS[name])
    clip = read_clip(str(path), MediaOptions(FrameRule(fps, 128)))

    assert (clip.fps, clip.frame_indices) == (30, FrameRule(fps, 128).indices(90, 30))
    assert [frame_number(frame) for frame in clip.frames] == clip.frame_indices
    assert np.array_equal(clip.frames, all_frames(path)[clip.frame_indices])


def test_a_long_clip_is_sampled_without_decoding_all_of_it(tmp_path, monkeypatch):
    path = write_clip(tmp_path / "long.mp4", frames=600, sound=False, options={"g": "20"})
    decoded, decode_some = [], video._decode_some
    monkeypatch.setattr(video, "_decode_some", lambda *args: (decoded.append(0) or f for f in decode_some(*args)))
    monkeypatch.delattr(video, "_by_counting")

    assert [frame_number(frame) for frame in read_clip(str(path), MediaOptions(FrameRule(2, 3))).frames] == [
        0,
        300,
        599,
    ]
    assert len(decoded) <= 3 * 20


def test_a_cut_without_re_encoding_starts_at_its_first_visible_frame(tmp_path):
    whole = write_clip(tmp_path / "whole.mp4", frames=60, sound=False, options={"g": "100"})
    clip = read_clip(str(remux(whole, tmp_path / "cut.mp4", shift=Fraction(17, 10))), TWO_FPS)
    assert clip.frame_indices[-1] == 42
    assert [frame_number(frame) for frame in clip.frames] == [17 + index for index in clip.frame_indices]


def test_recordings_joined_end_to_end_keep_their_order(tmp_path):
    parts = [write_video(tmp_path / f"{n}.ts", map(numbered_frame, range(n, n + 20)), 10).read_bytes() for n in (0, 20)]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    clip = read_clip(str(tmp_path / "joined.ts"), TWO_FPS)
    assert [frame_number(frame) for frame in clip.frames] == clip.frame_indices == FrameRule(2, 0).indices(40, 10)


def test_decord_gives_the_same_frames(tmp_path):
    pytest.importorskip("decord")
    path = str(write_clip(tmp_path / "clip.mp4", frames=75, fps=Fraction(30000, 1001)))
    ours, theirs = (
        read_clip(path, MediaOptions(FrameRule(2, 128), name, sampling_rate=16000)) for name in video.DECODERS
    )
    assert ours.frame_indices == theirs.frame_indices
    assert np.array_equal(ours.frames, theirs.frames)
    assert np.array_equal(ours.sound, theirs.sound)


@pytest.mark.parametrize("name, has_sound", [("pan.mkv", False), ("pan.mp4", True)])
def test_a_moving_textured_picture_equals_a_full_decode(tmp_path, name, has_sound):
    """Unlike flat colours, it makes the encoder predict frames from their neighbours, as footage does."""
    scene = np.random.default_rng(0).integers(0, 256, (24, 90, 3), dtype=np.uint8).repeat(4, axis=0).repeat(4, axis=1)
    frames = (np.ascontiguousarray(scene[:, 2 * step :][:, :160]) for step in range(90))
    path = write_video(tmp_path / name, frames, 30, tone(3) if has_sound else None)
    clip = read_clip(str(path), TWO_FPS)
    assert len(clip.frames) == 6
    assert np.array_equal(clip.frames, all_frames(path)[clip.frame_indices])
    assert (clip.sound is not None) == has_sound


def test_sound_is_the_whole_track_in_16_bits_whatever_the_frame_cap(tmp_path):
    path = write_video(tmp_path / "clip.mp4", map(numbered_frame, range(30)), 10, tone(3, pitch=1000))
    sound = read_clip(str(path), MediaOptions(FrameRule(2, 1), sampling_rate=16000)).sound

    assert len(sound) == pytest.approx(48000, abs=400)
    assert np.abs(np.fft.rfft(sound[16000:32000])).argmax() == 1000
    assert sound[16000:32000].std() == pytest.approx(0.5 / 2**0.5, abs=0.02)
    assert np.array_equal(sound * 32768, np.round(sound * 32768))
    assert read_clip(str(path), MediaOptions(FrameRule(2, 1))).sound is None


def test_legacy_pixels_went_through_jpeg_before_the_resize(tmp_path):
    path = str(write_clip(tmp_path / "clip.mp4"))
    plain = Image.fromarray(read_clip(path, TWO_FPS).frames[1])
    plain.save(encoded := io.BytesIO(), "JPEG")

    for jpeg, square, expected in [
        (True, False, Image.open(encoded)),
        (False, True, plain.resize((512, 512))),
        (True, True, Image.open(encoded).resize((512, 512))),
    ]:
        clip = read_clip(path, MediaOptions(FrameRule(2, 128), jpeg_round_trip=jpeg, square=square))
        assert np.array_equal(clip.frames[1], expected)


def test_a_still_image_is_one_silent_frame(tmp_path):
    Image.fromarray(numbered_frame(5)).save(tmp_path / "still.PNG")
    clip = read_clip(str(tmp_path / "still.PNG"), TWO_FPS)
    assert (clip.frame_indices, clip.sound, frame_number(clip.frames[0])) == ([0], None, 5)


def test_a_bad_file_is_named_with_its_fault(tmp_path):
    good = write_clip(tmp_path / "good.mp4", frames=200, sound=False)
    streamable = remux(good, tmp_path / "streamable.mp4", movflags="faststart").read_bytes()
    faults = {
        "is empty": b"",
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
        "damaged or not a video": b"<html>Not found</html>",
        "no index": good.read_bytes().rpartition(b"moov")[0][:-4],
        "truncated": streamable[: len(streamable) * 3 // 4],
        "not a video": b"ffconcat version 1.0\nfile good.mp4\n",
    }
    for cause, content in faults.items():
        (tmp_path / "bad.mp4").write_bytes(content)
        with pytest.raises(RowError, match=f"bad.mp4: .*{cause}"):
            read_clip(str(tmp_path / "bad.mp4"), TWO_FPS)
    for path, cause in [(tmp_path / "absent.mp4", "No such file"), ("/dev/null", "not a regular file")]:
        with pytest.raises(RowError, match=cause):
            read_clip(str(path), TWO_FPS)
