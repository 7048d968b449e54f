"""A small example eval that needs no data of anyone else's: its drawn clips and match, questions and config."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import yaml
from PIL import Image, ImageDraw, ImageFont

from avlm.config.layers import Override
from avlm.config.resolve import GivenKeys
from avlm.config.vary import part_varied
from avlm.launch.cells import make_job
from avlm.media.clip import Frames
from avlm.runs.job import JobSpec

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SIZE = (480, 360)
FPS = 12
SECONDS = 2


class Scene(NamedTuple):
    """The content of one drawn clip, and so the answers to its questions."""

    colour: str
    shape: str
    background: str
    word: str


SCENES = (
    Scene("red", "circle", "white", "GOAL"),
    Scene("yellow", "square", "black", "FOUL"),
    Scene("blue", "triangle", "green", "ACE"),
)
CHOICES = {
    "colour": ("What colour is the moving shape?", ("blue", "red", "yellow")),
    "shape": ("Which shape moves?", ("square", "triangle", "circle")),
    "background": ("What colour is the background?", ("white", "black", "green")),
}


def write_example(folder: Path) -> JobSpec:
    """A sweep that asks with and without the clips. No exported variable may redirect it."""
    rows: list[dict[str, Any]] = []
    for scene in SCENES:
        clip = f"clips/{scene.colour}_{scene.shape}.mp4"
        _write_clip(folder / clip, _draw(scene))
        rows += _questions(scene, clip)
    _write_clip(folder / "match.mp4", (picture for scene in SCENES for picture in _draw(scene)))
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config: dict[str, Any] = {
        "model_name": "hf_vlm",
        "model_path": MODEL,
        "data_path": str(folder / "questions.jsonl"),
        "video_root": str(folder),
        "base_output_dir": str(folder),
        "inference_name": "run",
        "video_fps": 2,
        "max_video_frames": 4,
        "max_new_tokens": 16,
        "ranks": 1,
        "vary": {"text_only": [False, True]},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")
    plain, varied = part_varied([Override(key, value, "config.yaml") for key, value in config.items()])
    return make_job(GivenKeys(plain, varied, [], []))


def _draw(scene: Scene) -> Iterator[Frames]:
    font = ImageFont.load_default(64)
    for number in range(FPS * SECONDS):
        image = Image.new("RGB", SIZE, scene.background)
        pen = ImageDraw.Draw(image)
        pen.text((SIZE[0] / 2, 60), scene.word, "black" if scene.background == "white" else "white", font, "mm")
        centre, radius = (110 + 260 * number / (FPS * SECONDS), 230), 90
        if scene.shape == "circle":
            pen.circle(centre, radius, scene.colour)
        else:
            pen.regular_polygon((*centre, radius), 4 if scene.shape == "square" else 3, fill=scene.colour)
        yield np.asarray(image)


def _questions(scene: Scene, clip: str) -> Iterator[dict[str, Any]]:
    for topic, (question, options) in CHOICES.items():
        lines = [f"{letter}. {option}" for letter, option in zip("ABC", options, strict=True)]
        truth = getattr(scene, topic)
        text = "\n".join([question, *lines, "Answer with the letter."])
        yield _row(clip, topic, "mcq", text, f"({'ABC'[options.index(truth)]}) {truth}")
    yield _row(clip, "word", "open_ended", "What word is written at the top?", scene.word)


def _row(clip: str, topic: str, kind: str, question: str, truth: str) -> dict[str, Any]:
    return {
        "id": f"{Path(clip).stem}_{topic}",
        "class": topic,
        "evaluation_type": kind,
        "conversation": [
            {"role": "user", "content": [{"type": "video", "path": clip}, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": truth}]},
        ],
    }


def _write_clip(path: Path, pictures: Iterable[Frames]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w") as container:
        video = container.add_stream("libx264", rate=FPS)
        video.width, video.height = SIZE
        for picture in pictures:
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(video.encode(None))
