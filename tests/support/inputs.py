"""Clips, rows and settings for tests."""

import json
import tempfile
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from avlm.config.layers import Override
from avlm.config.parts import View
from avlm.config.resolve import resolve_spec
from avlm.data.dataset import Dataset
from avlm.data.rows import Row
from avlm.data.turns import make_turn
from avlm.launch.cells import resolve_job
from avlm.media.clip import Clip
from avlm.media.frame_rule import FrameRule
from avlm.media.paths import MediaRef
from avlm.runs.info import RunInfo

NUMBER_BITS = 10

SAMPLING_RATE = 48000


def noise_clip(seed, frames=5, size=(48, 80), seconds_of_sound=0.7):
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 256, (frames, size[0] // 8, size[1] // 8, 3), dtype=np.uint8)
    sound = random.normal(0, 0.1, int(16000 * seconds_of_sound)).astype(np.float32) if seconds_of_sound else None
    return Clip(coarse.repeat(8, axis=1).repeat(8, axis=2), list(range(0, 15 * frames, 15)), 30.0, sound)


def numbered_frame(number, colour=(200, 60, 60)):
    """A picture that shows its number as a row of black and white squares."""
    frame = np.full((48, 16 * NUMBER_BITS, 3), colour, dtype=np.uint8)
    for bit in range(NUMBER_BITS):
        frame[:16, 16 * bit : 16 * bit + 16] = 255 * (number >> bit & 1)
    return frame


def frame_number(frame):
    return sum(int(frame[8, 16 * bit + 8].mean() > 128) << bit for bit in range(NUMBER_BITS))


def tone(seconds, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * SAMPLING_RATE)) / SAMPLING_RATE)


def write_clip(path, frames=20, fps=10, sound=True, seed=0, **encoding):
    colour = np.random.default_rng(seed).integers(0, 256, 3)
    track = tone(frames / fps, 300 + 100 * seed) if sound else None
    return write_video(path, (numbered_frame(number, colour) for number in range(frames)), fps, track, **encoding)


def write_clip_with_a_wiped_end(path):
    """Ten seconds with a key frame in each. Only the last frames' data is damaged."""
    write_clip(path, frames=100, sound=False, options={"g": "10"})
    data = bytearray(path.read_bytes())
    end = data.rindex(b"moov") - 4
    data[end - 400 : end] = bytes(400)
    path.write_bytes(data)
    return path


def write_timed_clip(
    path,
    ticks,
    rate,
    codec="libx264",
    options=None,
    pix_fmt="yuv420p",
    size=(48, 160),
    rotation=0,
    mirrored=False,
    sound=None,
    layout="mono",
):
    """A frame at each of these multiples of 1 / rate, showing that number."""
    with av.open(str(path), "w") as container:
        height, width = size[::-1] if rotation % 180 else size
        video = container.add_stream(codec, rate, options, height=height, width=width, pix_fmt=pix_fmt)
        if rotation or mirrored:
            video.set_display_rotation(rotation, hflip=mirrored)
        audio = None if sound is None else container.add_stream("aac", SAMPLING_RATE, layout=layout)
        for tick in ticks:
            picture = np.pad(numbered_frame(tick), [(0, 32), (0, 32), (0, 0)])[: size[0], : size[1]]
            frame = av.VideoFrame.from_ndarray(
                np.rot90(picture[:, ::-1] if mirrored else picture, -rotation // 90).copy()
            )
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        if audio:
            samples = av.AudioFrame.from_ndarray(np.tile(sound, (audio.channels, 1)).astype("f4"), "fltp", layout)
            samples.sample_rate, samples.pts = SAMPLING_RATE, 0
            container.mux(audio.encode(samples) + audio.encode(None))
    return path


def question_row(index, question, before=(), has_clip=True):
    turns = [make_turn(message["role"], message["content"]) for message in before]
    return Row(index, {}, (*turns, make_turn("user", MediaRef("clip.mp4") if has_clip else None, question)))


def hf_row(clip, question, answer="(A) yes", **fields):
    content = [{"type": "video", "path": str(clip)}, {"type": "text", "text": question}]
    reply = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
    return {**fields, "conversation": [{"role": "user", "content": content}, reply]}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def make_spec(**values):
    values = {"model_path": "/nowhere", "data_path": "/nowhere.jsonl", **values}
    return resolve_spec(None, [Override(key, value, "test") for key, value in values.items()])


def job_of(config=None, **values):
    return resolve_job(config, [Override(key, value, "test") for key, value in values.items()])


def open_dataset(spec):
    return Dataset(spec.data, spec.view.preset)


def frame_rule(fps, cap, preprocessing):
    return FrameRule.of(View(video_fps=fps, max_video_frames=cap, preprocessing=preprocessing))


def run_info(rows=1, dtype="bfloat16", **values):
    """The record of a run on so many rows of one clip."""
    with tempfile.TemporaryDirectory() as folder:
        spec = make_spec(data_path=write_rows(Path(folder, "rows.jsonl"), [hf_row("a.mp4", "?")] * rows), **values)
        with closing(open_dataset(spec := spec.with_values(video_root=Path("/")))) as dataset:
            return RunInfo.describe(spec, dataset, {}, dtype, 1)


def write_video(path, frames, fps, sound=None, codec="libx264", options=None):
    """`frames` are RGB pictures, and `sound` is mono at SAMPLING_RATE."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w") as container:
        video = container.add_stream(codec, rate=fps, options=options)
        audio = None if sound is None else container.add_stream("aac", rate=SAMPLING_RATE, layout="mono")
        for number, picture in enumerate(frames):
            if number == 0:
                video.codec_context.height, video.codec_context.width = picture.shape[:2]
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(video.encode(None))
        if audio is not None:
            samples = av.AudioFrame.from_ndarray(np.asarray(sound, np.float32)[None], format="fltp", layout="mono")
            samples.sample_rate, samples.pts = SAMPLING_RATE, 0
            container.mux(audio.encode(samples) + audio.encode(None))
    return path
