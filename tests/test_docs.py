"""The manual: the guides' commands work as written, and every link leads somewhere."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from avlm import cli, demo
from avlm.launch.slurm.libraries import take_snapshot
from tests.checkpoints.helpers import IN_PROJ, low_rank, save_adapter
from tests.support import tiny_omni, tiny_vlms
from tests.support.inputs import hf_row, read_rows, write_clip, write_rows

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", "CHANGELOG.md", "avlm/inference/README.md", *(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ROWS, SMOKE_ROWS = 18, 16


def code_blocks(text, language):
    return [code for kind, code in FENCED.findall(text) if kind == language]


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """A working directory with the base, the adapters and the eval file that the guide's settings name."""
    model = tiny_omni.make_model()
    model.language_model.lm_head.weight.data[: len(tiny_omni.SPECIAL_TOKENS)] = 0  # or its answers end at once
    base = tiny_omni.save_native(tmp_path / "ckpt/base", model)
    shape = load_file(base / "model.safetensors")[f"{IN_PROJ}.weight"].shape
    for step, alpha in {199: 8, 399: 64}.items():
        save_adapter(tmp_path / f"ckpt/lora/epoch_0_step_{step}/model", {IN_PROJ: low_rank(shape)}, lora_alpha=alpha)
    clips = [write_clip(tmp_path / f"{seed}.mp4", seed=seed).name for seed in range(2)]
    rows = [
        hf_row(clips[n % 2], f"Who wins point {n}?\n(A) Ana\n(B) Bo", "(B) Bo", id=n, evaluation_type="mcq")
        for n in range(ROWS)
    ]
    write_rows(tmp_path / "eval.jsonl", rows)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Runs an `avlm` command line in this process, which saves importing torch for each, and returns its output."""
    monkeypatch.setattr(cli, "interrupt_on_signals", lambda: None)

    def run(line):
        words = shlex.split(line, comments=True)
        assert words[0] == "avlm", line
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit) as ending:
            cli.main()
        printed = "".join(capsys.readouterr())
        assert ending.value.code == 0, f"{line}\n{printed}"
        return printed

    return run


def test_the_lora_guide_leads_from_smoke_test_to_report(users_folder, run_command):
    guide = (ROOT / "docs/lora.md").read_text()
    [settings] = code_blocks(guide, "yaml")
    Path("lora.yaml").write_text(settings + "device: cpu\ndecode_workers: 1\n")
    printed = "".join(run_command(line) for block in code_blocks(guide, "bash") for line in block.splitlines())

    assert "no row would fail" in printed
    assert "the engines agree" in printed

    runs = [users_folder / "outputs" / name for name in ("smoke", "lora/epoch_0_step_399", "lora/none")]
    smoke, lora, base = ([row["reasoning_trace"] for row in read_rows(run / "predictions.jsonl")] for run in runs)
    assert (len(smoke), len(lora), len(base)) == (SMOKE_ROWS, ROWS, ROWS)
    assert all(lora + base)
    assert smoke == lora[:SMOKE_ROWS]
    assert lora != base
    adapters = [json.loads((run / "run_info.json").read_text())["settings"]["adapter_path"] for run in runs]
    assert [bool(adapter) for adapter in adapters] == [True, True, False]

    scores = json.loads((runs[1] / "mcq/mcq_results.json").read_text())
    assert (scores["total_mcq_questions"], scores["baseline"]["num_paired"]) == (ROWS, ROWS)
    assert Path(scores["baseline"]["folder"]).name == "none"

    cells = [line[0] for line in csv.reader(Path("outputs/lora/scores.csv").read_text().splitlines()[1:])]
    assert cells == ["none", "epoch_0_step_199", "epoch_0_step_399"]

    named = re.findall(r"`(outputs/\S+)`", guide)
    assert named
    assert [path for path in named if not Path(path).is_file()] == []


@pytest.mark.parametrize("is_real", [False, True], ids=["tiny model", "the demo's model"])
def test_the_match_guide_leads_from_a_spreadsheet_to_one_of_answers(tmp_path, monkeypatch, run_command, is_real):
    if is_real and not os.environ.get("AVLM_TEST_DOWNLOADS"):
        pytest.skip("downloads 1 GB; set AVLM_TEST_DOWNLOADS=1")
    monkeypatch.chdir(tmp_path)
    demo.write_example(tmp_path / "avlm-demo")
    guide = (ROOT / "docs/match.md").read_text()
    [sheet], [settings] = code_blocks(guide, "csv"), code_blocks(guide, "yaml")
    assert demo.MODEL in settings
    model = demo.MODEL if is_real else tiny_vlms.save(tmp_path / "tiny", *tiny_vlms.make_smolvlm())
    Path("points.csv").write_text(sheet)
    Path("match.yaml").write_text(settings.replace(demo.MODEL, str(model)) + "device: cpu\ndecode_workers: 1\n")
    printed = "".join(run_command(line) for block in code_blocks(guide, "bash") for line in block.splitlines())

    assert "no row would fail" in printed
    assert [path for path in re.findall(r"`(outputs/\S+)`", guide) if not Path(path).is_file()] == []
    records = read_rows(Path("outputs/match/predictions.jsonl"))
    assert [record["media"][0]["end"] for record in records] == [2, 4, 6, 4]
    with Path("outputs/match/predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert (header[:9], len(rows)) == (sheet.splitlines()[0].split(";"), 4)
    if is_real:
        assert "FOUL" in records[3]["prediction"].upper()


def make_the_edits(guide, checkout):
    """A Python block is a new file, named in its first line. A diff block changes one place of a file."""
    for code in code_blocks(guide, "python"):
        path = checkout / code.partition("\n")[0].removeprefix("# ")
        path.parent.mkdir(exist_ok=True)
        path.write_text(code)
    for name, *lines in (code.splitlines(keepends=True) for code in code_blocks(guide, "diff")):
        path = checkout / name.removeprefix("--- ").strip()
        before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert path.read_text().count(before) == 1, before
        path.write_text(path.read_text().replace(before, after))


def test_the_guide_to_extending_adds_a_family_and_a_setting(tmp_path):
    guide = (ROOT / "docs/extending.md").read_text()
    take_snapshot(tmp_path / "checkout")
    make_the_edits(guide, tmp_path / "checkout")
    tiny_vlms.save(tmp_path / "ckpt", *tiny_vlms.make_smolvlm())
    write_rows(tmp_path / "eval.jsonl", [hf_row(write_clip(tmp_path / "a.mp4"), f"Who wins {n}?") for n in range(6)])
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "checkout"), "CUDA_VISIBLE_DEVICES": ""}
    printed = ""
    for line in code_blocks(guide, "bash"):
        for command in ([sys.executable, "-m", *shlex.split(words)] for words in line.splitlines()):
            done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            printed += done.stdout + done.stderr

    assert re.search(r"family +Acme", printed)
    assert "# lower_case: false" in printed
    runs = (read_rows(tmp_path / f"outputs/{name}/predictions.jsonl") for name in ("infer", "lower"))
    usual, lower = ([row["prediction"] for row in rows] for rows in runs)
    assert usual != lower == [text.lower() for text in usual]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """Those that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_resolves():
    links = [(page, link) for page in sorted(PAGES) for link in relative_links(ROOT / page)]
    assert any("#" in link for _, link in links)
    assert [(page, link) for page, link in links if not resolves(ROOT / page, link)] == []


def test_the_readme_links_to_every_page():
    assert "docs/lora.md" in PAGES
    assert set(PAGES) - set(relative_links(ROOT / "README.md")) == {"README.md"}
