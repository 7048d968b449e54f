"""Flags and messages of the command line, in this process."""

import errno
import re
import sys
from pathlib import Path

import pytest
import yaml

import avlm
from avlm import cli
from avlm.config.spec import KEYS
from avlm.launch import local
from avlm.runs.sweep import Cell, SweepInfo
from tests.support.inputs import make_spec, run_info

RUN = "run --model-path /m --data-path /d"


@pytest.fixture
def call(monkeypatch, capsys):
    monkeypatch.setattr(cli, "interrupt_on_signals", lambda: None)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["avlm", *line.split()])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, "".join(capsys.readouterr())

    return call


def test_the_version(call):
    assert call("--version") == (0, f"avlm {avlm.__version__}\n")


def test_the_list_of_settings_is_a_config_of_every_default(call):
    status, listing = call("settings")
    listed = yaml.safe_load("\n".join(re.findall(r"^# ([a-z_]+:.*)", listing, re.MULTILINE)))
    assert (status, tuple(listed)) == (0, KEYS)
    defaults = {key: value for key, value in listed.items() if key not in ("model_path", "data_path")}
    assert make_spec(**defaults).by_key() == make_spec().by_key()


def test_every_key_has_a_flag_with_hyphens_or_underscores(call, monkeypatch):
    def show(settings):
        raise avlm.RefusedError(", ".join(map(settings.common.cite, ("video_fps", "dtype", "reasoning"))))

    monkeypatch.setattr(local, "run_here", show)
    _, message = call(f"{RUN} --video-fps 4 --dtype=BF16 --set Reasoning=Yes --video_fps 4")
    assert "video_fps 4.0 (from --video-fps), dtype bfloat16 (from --dtype), reasoning True (from --set)" in message


@pytest.mark.parametrize(
    "line, message",
    [
        (f"{RUN} --adapter-path /a --adapter-path /b", "adapter_path is given twice, as /a .* and as /b"),
        (f"{RUN} --data-path /e", "data_path is given twice"),
        (f"{RUN} --set model_path=/n", "model_path is given twice"),
        (f"{RUN} --config a --config b", "--config is given twice"),
        (f"{RUN} --set fps=4", "did you mean video_fps"),
        ("export --model-path /m --output a --output b", "--output is given twice"),
        ("export --model-path /m --output a --data-path /d --set ranks=2", "no use for ranks 2 .*, data_path /d"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(call, line, message):
    status, printed = call(line)
    assert status == 2
    assert re.search(message, printed)


def test_an_export_takes_a_runs_whole_file(call, tmp_path):
    (tmp_path / "run.yaml").write_text("model_path: /m\ndata_path: /d\nranks: 2")
    assert "model_path /m (from " in call(f"export --config {tmp_path}/run.yaml --output {tmp_path}/out")[1]


def test_a_merge_takes_each_cell_of_a_sweep_that_has_started(call, tmp_path):
    SweepInfo(varied=[], cells=[Cell(name=name, values={}, labels={}) for name in "ab"]).write(tmp_path)
    (tmp_path / "b").mkdir()
    run_info(1).write(tmp_path / "b")
    said = "a: not started\nb: partial: 0 of 1 rows, 0 of them failed\n"
    assert call(f"merge {tmp_path}") == (0, f"{tmp_path}/b/predictions.partial.jsonl\n{said}")


def test_a_merge_on_a_read_only_folder_names_the_file(call, tmp_path, monkeypatch):
    run_info(1).write(tmp_path)

    def refuse(path, *_, **__):  # permissions don't bind root
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "unlink", refuse)
    monkeypatch.setattr(Path, "replace", refuse)
    assert call(f"merge {tmp_path}") == (2, f"error: {tmp_path}/predictions.partial.jsonl: Read-only file system\n")
