"""The benchmark's clips and rows."""

import json
import random
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import av
import numpy as np
from PIL import Image
from stand_in import WORDS

from tests.support.inputs import SAMPLING_RATE, write_video

SOURCE_CLIPS = 2


class Footage(NamedTuple):
    width: int
    height: int
    fps: int
    bit_rate: str


HD = Footage(1280, 720, 30, "5M")
BROADCAST = Footage(1920, 1080, 50, "12M")


def between(low, high, mean=None):
    """Whole numbers from low to high: uniform, or skewed to the given mean."""
    share = 0.5 if mean is None else (mean - low) / (high - low)
    a, b = (1, 1) if mean is None else (3 * share, 3 * (1 - share))
    return lambda draw: min(high, low + int((high - low + 1) * draw.betavariate(a, b)))


@dataclass(frozen=True)
class Workload:
    questions: int  # a clip
    question_tokens: Callable
    answer_tokens: Callable
    clips: int  # enough for 20 s of work, and to outweigh the last answers' steps
    footage: Footage = HD
    cut_to: tuple | None = None  # each clip to a random length between these seconds
    settings: dict = field(default_factory=dict)
    checkpoint: dict = field(default_factory=dict)
    options: str = ""  # the letters that each question ends with, within its number of tokens


_SHORT = (24, between(40, 79), between(16, 16))
_TENNIS = (18, between(30, 170, mean=120), between(5, 60, mean=28))
_SAMPLING = {"temperature": 0.6, "top_p": 0.95}
_THINKING = {"reasoning": True, "reasoning_budget": 16384, "max_new_tokens": 20480, **_SAMPLING}
WORKLOADS = {
    "short": Workload(*_SHORT, clips=144),
    "tennis": Workload(*_TENNIS, clips=120),
    "sparse": Workload(1, between(120, 120), between(16, 16), clips=240),
    "sampled": Workload(*_TENNIS, clips=120, settings=_SAMPLING),
    "choices": Workload(*_TENNIS, clips=120, settings={"choice_probs": True}, options="ABCD"),
    "thinking": Workload(8, _TENNIS[1], between(200, 4000, mean=800), clips=240, settings=_THINKING),
    "broadcast": Workload(*_TENNIS, clips=120, footage=BROADCAST),
    "mixed": Workload(*_SHORT, clips=170, cut_to=(5, 12)),
    "long": Workload(*_SHORT, clips=36, settings={"video_fps": 11}),  # reaches the cap of 128 frames
    "heavy": Workload(
        *_SHORT,
        clips=16,
        settings={"video_fps": 3, "max_video_frames": 32},
        checkpoint={"patches": 4096, "temporal_size": 1},
    ),
}


def write_sources(folder, seconds=12, footage=HD):
    """Panning, textured pictures with B-frames, which cost about as much to decode as real footage of that size."""
    width, height, fps, bit_rate = footage

    def write(seed):
        path = folder / f"source_{height}p{fps}_{seed}.mp4"
        if path.exists():
            return path
        noise = np.random.default_rng(seed)
        frames = seconds * fps
        size = (width + 3 * frames, height + frames)
        layers = (noise.integers(0, 85, (size[1] // cell, size[0] // cell, 3), np.uint8) for cell in (64, 16, 4))
        scene = reduce(np.add, (np.asarray(Image.fromarray(layer).resize(size)) for layer in layers))
        grain = noise.integers(0, 6, (7, height, width, 3), np.uint8)
        pictures = (scene[n : n + height, 3 * n : 3 * n + width] + grain[n % 7] for n in range(frames))
        sound = noise.normal(0, 0.1, seconds * SAMPLING_RATE)
        return write_video(path, pictures, fps, sound, options={"preset": "faster", "b": bit_rate})

    with ThreadPoolExecutor() as pool:
        return list(pool.map(write, range(SOURCE_CLIPS)))


def copy_start(source, path, seconds):
    with av.open(str(source)) as reader, av.open(str(path), "w") as writer:
        streams = [writer.add_stream_from_template(stream) for stream in reader.streams]
        for packet in reader.demux():
            if packet.size and (packet.dts or 0) * packet.time_base < seconds:
                packet.stream = streams[packet.stream.index]
                writer.mux(packet)


def write_question(words, letters):
    """An option has five tokens."""
    options = (f"\n({letter}) {word}" for letter, word in zip(letters, words, strict=False))
    return " ".join(words[5 * len(letters) :]) + "".join(options)


def write_eval(folder, workload, sources, clips, questions=None, seed=0):
    """Each clip is a file of its own, and the rows are shuffled."""
    draw = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    rows: list[dict] = []
    for number in range(clips):
        source, path = sources[number % len(sources)], folder / f"{number}.mp4"
        if workload.cut_to:
            copy_start(source, path, draw.uniform(*workload.cut_to))
        else:
            shutil.copyfile(source, path)
        for _ in range(questions or workload.questions):
            words = draw.choices(WORDS[:100_000], k=workload.question_tokens(draw))
            content = [
                {"type": "video", "path": f"{number}.mp4"},
                {"type": "text", "text": write_question(words, workload.options)},
            ]
            metadata = {"question_tokens": len(words), "answer_tokens": workload.answer_tokens(draw)}
            rows.append({"id": len(rows), "metadata": metadata, "conversation": [{"role": "user", "content": content}]})
            rows[-1] |= {"evaluation_type": "mcq"} if workload.options else {}
    draw.shuffle(rows)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"
