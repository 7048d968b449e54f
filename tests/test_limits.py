"""Past each limit comes a refusal, in a process whose memory and processor time are capped."""

import gzip
import struct
import subprocess
import sys
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest

from avlm.config.yaml_file import read_yaml_mapping
from avlm.errors import RowError
from avlm.media import audio
from avlm.media.clip import MediaOptions
from avlm.media.frame_rule import FrameRule
from avlm.media.reader import read_clip, skim_outline
from avlm.processes import child_environment
from tests.support.inputs import write_clip

SPARE_MEGABYTES = 200
CAPPED = f"""
import resource, sys
from pathlib import Path
import psutil
from avlm.config.yaml_file import read_yaml_mapping
from avlm.data.jsonl import read_json_rows
from avlm.errors import RefusedError, RowError
from avlm.media.reader import MediaOptions, read_clip
from avlm.media.frame_rule import FrameRule

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + ({SPARE_MEGABYTES} << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
read = {{".jsonl": lambda path: list(read_json_rows(path)), ".yaml": read_yaml_mapping}}
clip = lambda path: read_clip(str(path), MediaOptions(FrameRule(0, int(sys.argv[1])))).frame_indices
for path in map(Path, sys.argv[2:]):
    try:
        print("read", read.get(path.suffix, clip)(path))
    except (RefusedError, RowError) as error:
        print(error)
"""


def under_a_cap(*paths, max_frames=0):
    command = [sys.executable, "-c", CAPPED, str(max_frames), *paths]
    return subprocess.run(command, env=child_environment(), stdout=subprocess.PIPE, text=True, check=True).stdout


def gigabyte_after(start):
    return gzip.compress(start) + gzip.compress(b"x" * (1 << 20)) * 1024


def png_header(width, height):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def test_rows_configs_and_pictures_past_a_limit(tmp_path):
    laughs = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    merges = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))
    cases = {
        "line.jsonl": (gigabyte_after(b'{}\n{"id": "'), "line 2: a row may have at most 4,194,304 characters"),
        "item.jsonl": (gigabyte_after(b'[{},\n{"id": "'), "line 2: a row may have at most 4,194,304 characters"),
        "deep.jsonl": (b'{"a":' + b"[" * 100 + b"]" * 100 + b"}", "line 1: a row may nest at most 100 levels"),
        "deeper.jsonl": (b'{"a":' * 500_000, "line 1: a row may nest at most 100 levels"),
        "deep-item.jsonl": (b"[" * 500_000, "line 1: a row may nest at most 100 levels"),
        "large.yaml": (gigabyte_after(b"a: "), "at most 1,048,576 characters"),
        "deep.yaml": (b"a: " + b"[" * 101 + b"]" * 101, "nest at most 100 levels"),
        "deeper.yaml": (b"a: " + b"[" * 500_000, "nest"),
        "laughs.yaml": (laughs.encode(), "at most 100,000 values"),
        "merges.yaml": (merges.encode(), "at most 100,000 values"),
        "endless.yaml": (b"a: &a [*a]", "at most 100,000 values"),
        "huge.png": (png_header(9000, 9000), "limit of 67,108,864 pixels"),
        "huger.png": (png_header(90_000, 90_000), "limit of 67,108,864 pixels"),
        "huge.y4m": (b"YUV4MPEG2 W9000 H9000 F25:1 C420\nFRAME\n", "limit of 67,108,864 pixels"),
    }
    for name, (content, _) in cases.items():
        (tmp_path / name).write_bytes(content)
    messages = under_a_cap(*(tmp_path / name for name in cases)).splitlines()
    for (name, (_, expected)), message in zip(cases.items(), messages, strict=True):
        assert name in message and expected in message


def test_ordinary_aliases_are_read(tmp_path):
    (tmp_path / "a.yaml").write_text("shared: &shared {video_fps: 1}\n<<: *shared\n")
    assert read_yaml_mapping(tmp_path / "a.yaml")["video_fps"] == "1"


@pytest.fixture(scope="module")
def match(tmp_path_factory):
    """Half an hour at 10 frames a second: 18 GiB as pixels. One encoded second is repeated."""
    path = tmp_path_factory.mktemp("match") / "match.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, {"bf": "0"}, width=800, height=450)
        frames = [av.VideoFrame.from_ndarray(np.full((450, 800, 3), 20 * n, np.uint8)) for n in range(10)]
        second = [bytes(packet) for frame in (*frames, None) for packet in stream.encode(frame)]
        for number in range(18_000):
            packet = av.Packet(second[number % 10])
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 10), number % 10 == 0
            packet.pts = packet.dts = number
            container.mux(packet)
    return path


def test_memory_follows_the_frames_kept_and_not_the_clips_length(match, tmp_path):
    data = bytearray(match.read_bytes())
    end = data.rindex(b"moov") - 4
    data[end - 3000 : end] = bytes(3000)
    (tmp_path / "damaged.mp4").write_bytes(data)

    whole, damaged = under_a_cap(match, tmp_path / "damaged.mp4", max_frames=8).splitlines()
    assert whole == f"read {FrameRule(0, 8).indices(18_000, 10)}"
    assert "damaged.mp4: " in damaged and "is damaged" in damaged
    assert "more than the limit of 16 GiB; lower max_video_frames" in under_a_cap(match)


@pytest.mark.parametrize("read", [read_clip, skim_outline])
def test_sound_past_its_limit(tmp_path, read, monkeypatch):
    monkeypatch.setattr(audio, "MAX_SOUND_HOURS", 1 / 3600)
    with pytest.raises(RowError, match="sound is longer than the limit"):
        read(str(write_clip(tmp_path / "clip.mp4")), MediaOptions(FrameRule(1, 1), sampling_rate=16000))
