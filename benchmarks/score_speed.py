"""Times `avlm score`, `report` and `compare`, as whole processes, on made-up runs of a real test split's size.

    python benchmarks/score_speed.py [--rows 26000] [--cells 20] [--repeats 3] [--keep DIR]

With Chromium and Playwright, it also times the page.
"""

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from avlm.demo import write_example
from avlm.processes import child_environment
from avlm.runs.sweep import Cell, SweepInfo

CLASSES = 16
ROWS_A_CLIP = 12
WORDS = "player serve rally winner error net line court left right forehand backhand white shirt cap point".split()  # noqa: SIM905
# Only the first is the quick case, in which a fine-tuned model repeats the option.
SPELLINGS = ("({0}) {1}", "{0}.", "{1}", "The rally is short, so the answer is **({0})** {1}.")


def write_run(folder: Path, rows: int, skill: float) -> None:
    """The questions depend on `rows` alone. All are multiple choice, and no two are equal.

    Runs choose independently, but spell their choice for a question alike, as one model's checkpoints tend to.
    """
    questions, model = random.Random(0), random.Random(skill)
    folder.mkdir(parents=True)
    with (folder / "predictions.jsonl").open("w") as file:
        for index in range(rows):
            options = {letter: " ".join(questions.choices(WORDS, k=10)) for letter in "ABCD"}
            lines = [" ".join(questions.choices(WORDS, k=70)), *(f"({key}) {text}" for key, text in options.items())]
            truth, group = questions.choice("ABCD"), questions.randrange(CLASSES)
            choice = truth if model.random() < skill - group / 40 else model.choice("ABCD")
            answer = questions.choice(SPELLINGS).format(choice, options[choice])
            record = {
                "index": index, "id": f"q{index}", "class": f"class_{group:02}", "evaluation_type": "mcq",
                "super_category": f"super_{group // 4}", "fine_category": f"fine_{group // 2}",
                "video-sound": f"{index // ROWS_A_CLIP}.mp4", "ground_truth": f"({truth}) {options[truth]}",
                "prediction": answer, "inference_status": "success", "reasoning_trace": answer,
                "conversations": [{"role": "user", "content": "<video>\n" + "\n".join(lines)}],
                "finish_reason": "stop", "frame_indices": list(range(24)),
            }  # fmt: skip
            file.write(json.dumps(record) + "\n")


def write_sweep(folder: Path, rows: int, steps: int) -> None:
    cells = []
    for step in range(1, steps + 1):
        name = f"step_{100 * step}"
        write_run(folder / name, rows, 0.95 - 0.2 / step)
        cells.append(Cell(name=name, values={"adapter_path": f"/lora/{name}"}, labels={"adapter_path": name}))
    SweepInfo(varied=["adapter_path"], cells=cells).write(folder)


def time_command(label: str, *words: object, repeats: int = 1) -> None:
    seconds, cpu_before = [], sum(os.times()[2:4])
    for _ in range(repeats):
        started = time.monotonic()
        command = [sys.executable, "-m", "avlm", *map(str, words)]
        subprocess.run(command, env=child_environment(), check=True, capture_output=True)
        seconds.append(time.monotonic() - started)
    cpu = (sum(os.times()[2:4]) - cpu_before) / repeats
    each = ", ".join(f"{value:.1f}" for value in seconds)
    print(f"{label}: {statistics.median(seconds):.1f} s (of {each}), {cpu:.1f} s of CPU; load {os.getloadavg()[0]:.1f}")


def time_page(report: Path, chromium: str) -> None:
    from playwright.sync_api import sync_playwright

    search = """() => {
        const started = performance.now(), form = document.getElementById("filters");
        form.search.value = "net net net";
        form.dispatchEvent(new Event("input"));
        document.body.getBoundingClientRect();
        return performance.now() - started;
    }"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        started = time.monotonic()
        page.goto(report.as_uri())
        page.wait_for_selector("article")
        print(f"page of {report.stat().st_size / 1e6:.1f} MB: first rows after {time.monotonic() - started:.1f} s")
        print(f"its slowest filter, the first search: {page.evaluate(search):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=26_000)
    parser.add_argument("--cells", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3, help="Of each `score`.")
    parser.add_argument("--keep", type=Path, help="A new folder in which to leave the runs and the report.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (given.keep or Path(scratch)).absolute()
        write_example(root)
        for number in range(given.rows // ROWS_A_CLIP + 1):
            (root / f"{number}.mp4").symlink_to(root / "clips/red_circle.mp4")
        tuned, base = root / "tuned", root / "base"
        write_run(tuned, given.rows, 0.8)
        write_run(base, given.rows, 0.77)
        time_command("score", "score", tuned, repeats=given.repeats)
        time_command("score --baseline", "score", tuned, "--baseline", base, repeats=given.repeats)
        time_command("report on both", "report", tuned, base, "--video-root", root)
        write_sweep(sweep := root / "sweep", given.rows, given.cells)
        time_command(f"compare on {given.cells} cells", "compare", sweep, "--video-root", root)
        print(f"most memory of any command: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.2f} GiB")
        if chromium := shutil.which("chromium"):
            for folder in (tuned, sweep):
                time_page(folder / "report.html", chromium)


if __name__ == "__main__":
    main()
