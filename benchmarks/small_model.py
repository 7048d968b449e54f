"""Whole-process time of both engines with SmolVLM2 on your clips, 8 questions each, and whether their texts agree.

python benchmarks/small_model.py FOLDER_OF_CLIPS
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTIONS = [
    "What is the main subject?\nA. a vehicle\nB. an animal\nC. a person\nD. bottles\nAnswer with the letter.",
    "Where is this?\nA. outdoors\nB. indoors\nAnswer with the letter.",
    "Is this a cartoon? Answer yes or no.",
    "How many people can be seen?",
    "Which colour stands out most?",
    "Describe the clip in one sentence.",
    "What moves?",
    "Does the camera move? Answer yes or no.",
]


def timed_run(folder, model, engine, frames):
    settings = {"model_name": "hf_vlm", "engine": engine, "max_video_frames": frames, "max_new_tokens": 16, "ranks": 1}
    command = [sys.executable, "-m", "avlm", "run", f"--model-path={model}", f"--data-path={folder}/rows.jsonl"]
    command += [
        f"--base-output-dir={folder}",
        f"--inference-name={engine}",
        *(f"--set={k}={v}" for k, v in settings.items()),
    ]
    started = time.monotonic()
    subprocess.run(command, check=True)
    seconds = time.monotonic() - started
    return seconds, [
        json.loads(line)["prediction"] for line in (folder / engine / "predictions.jsonl").read_bytes().splitlines()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--frames", type=int, default=4)
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    clips = sorted(
        path.absolute() for path in arguments.clips.iterdir() if path.suffix in (".mp4", ".mkv", ".mov", ".webm")
    )
    rows = [
        {"video": str(clip), "conversation": [{"role": "user", "content": text}]}
        for text in QUESTIONS
        for clip in clips
    ]
    with tempfile.TemporaryDirectory() as name:
        Path(name, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (fast, fast_texts), (plain, plain_texts) = (
            timed_run(Path(name), arguments.model, engine, arguments.frames) for engine in ("fast", "plain")
        )
    same = sum(ours == theirs for ours, theirs in zip(fast_texts, plain_texts, strict=True))
    print(
        f"{len(rows)} rows: fast {fast:.0f} s, plain {plain:.0f} s, {plain / fast:.1f} times faster; {same} equal texts"
    )


if __name__ == "__main__":
    main()
