"""Each benchmark at a size that only shows that it still runs. No figure is judged."""

import re
import subprocess
import sys

import pytest

from avlm.config.resolve import CHECKOUT_ROOT
from tests.support import tiny_vlms
from tests.support.inputs import write_clip

TOYS = {
    "check_speed.py --clips 2 --seconds 1": r"2 clips took",
    "decoding.py --toy": r"both: .* clips/s.* equal frames",
    "driver_speed.py scale --clips 4": r"(?m)^100 ",
    "driver_speed.py balance --clips 4": r"4 clips took",
    "experts.py --toy 8 33": r"avlm +torch\n +8 .*\n +33 ",
    "headline.py --toy": r"tennis in FP8: .* times tennis",
    "load_speed.py --toy --repeats 1": r"safetensors",
    "qwen.py --toy --clips 2": r"qwen2_5_vl, .* times faster\nqwen3_vl, .* times faster",
    "read_replies.py": r"carefully .*read rightly",
    "score_speed.py --rows 24": r"report on both",
    "small_model.py {folder} --model {folder}/model": r"8 rows: fast .* 8 equal texts",
    "sweep.py sparse --toy --clips 2 --set decode_workers=1": r"sparse: 8 adapters .* rows/s",
    "stretches.py --toy": r"times as long as clips",
    "table_memory.py --rows 300": r"\| parquet \|",
    "throughput.py short --toy --clips 2 --set decode_workers=1": r"short: stock generate .* rows/s",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_clip(tmp_path_factory.mktemp("toys") / "clip.mp4").parent
    tiny_vlms.save(folder / "model", *tiny_vlms.make_smolvlm())
    return folder


@pytest.mark.parametrize("command", TOYS)
def test_a_benchmark_runs_and_prints_its_figures(command, folder):
    words = [word.format(folder=folder) for word in command.split()]
    done = subprocess.run([sys.executable, *words], cwd=CHECKOUT_ROOT / "benchmarks", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(TOYS[command], done.stdout), done.stdout


def test_no_benchmark_is_left_out():
    programs = {path.name for path in CHECKOUT_ROOT.glob("benchmarks/*.py") if "__main__" in path.read_text()}
    programs.remove("vllm_omni.py")  # it needs vLLM and a GPU
    assert programs == {command.split()[0] for command in TOYS}
