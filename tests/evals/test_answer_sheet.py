"""avlm merge --csv, and what a real spreadsheet makes of its file."""

import csv
import shutil
import subprocess
from contextlib import closing
from xml.etree import ElementTree

import pytest

from avlm.cli.merge import merge
from avlm.errors import RefusedError
from avlm.evals.csv_file import MAX_CELL, write_csv
from avlm.runs.journal import Journal
from tests.evals.folders import QUESTION, at_step, failed_record, open_record, record, start, write_run, write_sweep
from tests.launch.site import finish

AT_RISK = [
    "=1+1", "+44 20", "-x", "@a", " =A1", "007", "3-1", "15-40", "6/4", "1 1/2", "1234567890123456789", "12E3", "1e-5",
    "1.10", "1,000", "(5)", "50%", "$5", "0:01:23.5", "3 pm", "2026-03-01", "2026-03-01T10:00:00", "Mar 3", "SEPT2",
    "1.2.3", " 12", "True", "#N/A", "0.12345678901234567",
]  # fmt: skip
SAFE = [
    "two\nlines",
    'a "let", then; more',
    "Świątek 🎾",
    "Marta 3",
    "3 aces",
    "(A) 15",
    "A",
    "May",
    "12",
    "-0.5",
    "TRUE",
    "#1 seed",
    '["3", "1"]',
    "[12.5, 20]",
    "1|2|3",
    "#12",
    ">5",
    "12a",
]


def journalled(folder, records, rows=None, **settings):
    write_run(folder, [], rows=rows or len(records), **settings)
    (folder / "predictions.jsonl").unlink()
    with closing(Journal(folder, 0)) as journal:
        for item in reversed(records):
            journal.append(item)
    return folder


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def point(number, **more):
    return {"Video": f"{number // 2}.mp4", **more, "Error": "forced", "avlm error": None, "Score": "15-40"}


def test_answers_stand_beside_the_inputs_own_columns_and_torch_is_not_imported(tmp_path):
    rows = [
        record(0, "I think it is the receiver.", columns=point(0)),
        record(1, columns=point(1, Set=2)),
        failed_record(2, "1.mp4: No such file", columns=point(2)),
        record(3, "B", "", columns=point(3)),
        open_record(4, "=A lob,\nthen", columns=point(4), finish_reason="length"),
    ]
    ended = finish(start("merge", journalled(tmp_path, rows), "--csv", PYTHONPROFILEIMPORTTIME="1"))
    assert ended.stdout == f"{tmp_path}/predictions.csv\n"
    assert "avlm.evals.answer_sheet" in ended.stderr
    assert " torch\n" not in ended.stderr
    assert (tmp_path / "predictions.csv").read_bytes().startswith(b'\xef\xbb\xbf"Video"')
    headers, *lines = read_csv(tmp_path / "predictions.csv")
    assert headers[:5] == ["Video", "Set", "Error", "avlm error", "Score"]
    assert headers[5:] == ["prediction", "choice", "choice_text", "correct", "status", "avlm_avlm_error", "index"]
    assert lines[1][:5] == ["0.mp4", "2", "forced", "", "'15-40"]
    assert [line[5:] for line in lines] == [
        ["I think it is the receiver.", "B", "the receiver", "0", "answered", "", "0"],
        ["(A) the server", "A", "the server", "1", "answered", "", "1"],
        ["", "", "", "0", "failed", "1.mp4: No such file", "2"],
        ["B", "B", "the receiver", "", "answered", "", "3"],
        ["'=A lob,\nthen", "", "", "", "cut off", "", "4"],
    ]


def test_a_row_that_is_left_keeps_its_line_and_the_part_does_not_outlive_the_whole(tmp_path):
    rows = [open_record(number, "A lob.", columns={"question": "What?"}) for number in range(3)]
    merge(journalled(tmp_path, rows[::2], rows=3), csv=True)
    assert read_csv(tmp_path / "predictions.partial.csv") == [
        ["question", "clip", "prediction", "status", "error", "index"],
        ["What?", "0.mp4", "A lob.", "answered", "", "0"],
        ["", "", "", "not answered yet", "", "1"],
        ["What?", "1.mp4", "A lob.", "answered", "", "2"],
    ]
    merge(journalled(tmp_path, rows))
    assert [path.parent.parent.name for path in tmp_path.rglob("*.csv")] == ["previous"]


def test_each_cell_of_a_sweep_of_conversations_gets_a_sheet(tmp_path):
    write_sweep(tmp_path, [(at_step(1), None), (at_step(2), None)])
    media = [{"path": "/clips/0.mp4", "start": 3599.5, "end": 3661}]
    journalled(tmp_path / "step_1", [record(0, metadata={"court": ["clay"]}, media=media)])
    merge(tmp_path, csv=True)
    assert list(zip(*read_csv(tmp_path / "step_1/predictions.csv"), strict=True))[:9] == [
        ("id", "q0"), ("class", "winner"), ("evaluation_type", "mcq"), ("video", "0.mp4"),
        ("media", "/clips/0.mp4, 59:59.5 to 1:01:01"), ("question", QUESTION), ("answer", "(A) the server"),
        ("metadata.court", '["clay"]'), ("prediction", "(A) the server"),
    ]  # fmt: skip


def test_the_eval_file_is_neither_overwritten_nor_moved(tmp_path):
    (tmp_path / "predictions.csv").write_text("mine")
    (tmp_path / "points.csv").symlink_to("predictions.csv")
    with pytest.raises(RefusedError, match="is this run's eval file"):
        merge(journalled(tmp_path, [record(0)], data_path=str(tmp_path / "points.csv")), csv=True)
    assert (tmp_path / "predictions.csv").read_text() == "mine"


def test_only_what_a_spreadsheet_would_change_gets_an_apostrophe(tmp_path):
    lines = [AT_RISK, SAFE, [10**11, 10**11 - 1, -2.5, None, True, "a\0b"], ["🎾" * MAX_CELL]]
    risky, safe, others, [long] = read_csv(write_csv(tmp_path / "a.csv", lines))
    assert (risky, safe) == ([f"'{text}" for text in AT_RISK], SAFE)
    assert others == ["'100000000000", "99999999999", "-2.5", "", "true", "a\ufffdb"]
    assert long == "🎾" * (MAX_CELL // 2) + " [16,000 characters left out]"


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice (apt-get install libreoffice-calc)")
def test_libreoffice_shows_every_text_as_it_was_written(tmp_path):
    """It is set to guess all that it can, as Excel does. The last line is unguarded, to show that it does."""
    path = write_csv(tmp_path / "a.csv", [[text] for text in AT_RISK + SAFE])
    with path.open("a") as file:
        file.write('"007"\n')
    options = ["--infilter=CSV:44,34,76,1,,1033,false,true", f"-env:UserInstallation={(tmp_path / 'home').as_uri()}"]
    subprocess.run(["soffice", "--headless", *options, "--convert-to", "fods", path], cwd=tmp_path, check=True)
    cells = ElementTree.parse(tmp_path / "a.fods").iterfind(".//{*}table-cell")
    shown = ["\n".join("".join(line.itertext()) for line in cell.iterfind("{*}p")) for cell in cells]
    assert shown == [*(f"'{text}" for text in AT_RISK), *SAFE, "7"]
