"""An intact file is read, or called unsupported. It is never called damaged."""

import av
import numpy as np
import pytest
from PIL import Image

from avlm.errors import RowError
from avlm.media.reader import decode_outline, skim_outline
from tests.media.test_kinds_of_clip import numbers, read
from tests.media.test_reader import TWO_FPS
from tests.support.inputs import numbered_frame, tone, write_clip, write_timed_clip


def assert_unsupported(path, cause):
    for reader in (decode_outline, skim_outline):
        with pytest.raises(RowError, match=cause) as caught:
            reader(str(path), TWO_FPS)
        message = str(caught.value).removeprefix(str(path))
        assert "unsupported" in message
        assert "damaged" not in message


@pytest.mark.parametrize("frames, kept", [(25, [0, 24]), (3, [0])])
def test_raw_dv(tmp_path, frames, kept):
    with av.open(str(tmp_path / "tape.dv"), "w") as container:
        stream = container.add_stream("dvvideo", 25, width=720, height=576, pix_fmt="yuv420p")
        for number in range(frames):
            picture = np.pad(numbered_frame(number), [(0, 576 - 48), (0, 720 - 160), (0, 0)])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode(None))
    clip = read(tmp_path / "tape.dv")
    assert (numbers(clip), clip.steady_indices, clip.fps) == (kept, kept, 25)


@pytest.mark.parametrize("name, codec", [("a.nut", "libx264"), ("a.m2v", "mpeg2video"), ("a.wtv", "mpeg2video")])
def test_other_containers(tmp_path, name, codec):
    assert numbers(read(write_timed_clip(tmp_path / name, range(50), 25, codec))) == [0, 16, 33, 49]


def test_colour_spaces(tmp_path):
    def write(name):
        return write_clip(tmp_path / f"{name}.mp4", sound=False, options={"x264-params": f"colormatrix={name}"})

    constant, common, standard = (read(write(name)).frames for name in ("bt2020c", "bt2020nc", "smpte170m"))
    assert np.array_equal(constant, common)
    assert not np.array_equal(constant, standard)
    assert_unsupported(write("YCgCo"), "colour space")


@pytest.mark.parametrize(
    "name, codec", [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.m4a", "aac"), ("a.aac", "aac")]
)
def test_sound_alone(tmp_path, name, codec):
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, 48000, layout="mono")
        sound = av.AudioFrame.from_ndarray(tone(1).astype("f4")[None], "fltp", "mono")
        sound.sample_rate, sound.pts = 48000, 0
        container.mux(stream.encode(sound) + stream.encode(None))
    assert_unsupported(tmp_path / name, "sound and no video")


def test_a_rare_container_codec_or_image(tmp_path):
    assert_unsupported(write_timed_clip(tmp_path / "a.swf", range(5), 25, "flv"), "its format")
    Image.fromarray(numbered_frame(5)).save(tmp_path / "a.png", "GIF")
    assert_unsupported(tmp_path / "a.png", "none of JPEG")
    known = write_clip(tmp_path / "a.mkv").read_bytes()
    for ours, foreign, cause in [(b"V_MPEG4", b"V_OTHER", "video codec"), (b"A_AAC", b"A_NEW", "sound's codec")]:
        (tmp_path / "a.mkv").write_bytes(known.replace(ours, foreign))
        assert_unsupported(tmp_path / "a.mkv", cause)
