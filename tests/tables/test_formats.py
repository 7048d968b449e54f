"""Tables as programs save them give the clean file's rows, or a message with the cause."""

import datetime
import gzip
import json
import subprocess
import sys

import pyarrow.parquet
import pytest

from avlm.console import collect_warnings
from avlm.errors import RefusedError
from avlm.limits import MAX_ROW_CHARACTERS
from tests.support.inputs import hf_row, write_rows
from tests.tables.files import (
    ASKED,
    HEADER,
    POINTS,
    as_csv,
    asked,
    edit_sheet_xml,
    fingerprint,
    load,
    write_csv,
    write_parquet,
    write_workbook,
)

TABLE = [HEADER, *POINTS]
RECORDS = [dict(zip(HEADER, point, strict=True)) for point in POINTS]
COMMAS = [[str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in line] for line in TABLE]
WORDS = ["ID", " Video", "Start time (s)", "endTime", "QUESTION", "a", "b", "c", "Answer", "x"]
SAVED = {
    "plain.csv": as_csv(TABLE).encode(),
    "mark.CSV": as_csv(TABLE, quoting=1).encode("utf-8-sig"),
    "unicode text.txt": as_csv(TABLE, "\t").encode("utf-16"),
    "tabs.tsv.gz": gzip.compress(as_csv(TABLE, "\t").encode()),
    "semicolons.csv": as_csv(COMMAS, ";").encode(),
    "stated.csv": ("sep=^\n" + as_csv(TABLE, "^")).encode(),
    "old mac.csv": as_csv(TABLE, lineterminator="\r").encode(),
    "title.csv": ('"The" final; set 1\n[draft]\nQuestion\n,,\n' + as_csv(TABLE)).encode(),
    "gaps.csv": as_csv([["", *line, ""] for point in TABLE for line in (point, [], [" "])]).encode(),
    "words.csv": as_csv([WORDS, *POINTS]).encode(),
    "reversed.csv": as_csv([line[::-1] for line in TABLE]).encode(),
    "joined.csv": as_csv(TABLE[:2]).encode("utf-8-sig") + as_csv([HEADER, *POINTS[1:]]).encode("utf-8-sig"),
    "array.json": json.dumps(RECORDS).encode(),
    "lines named.txt": "\n".join(map(json.dumps, RECORDS)).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_as_it_is_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    with collect_warnings() as warnings:
        assert asked(load(tmp_path / name)) == ASKED
    assert not warnings


def test_a_resume_compares_the_cells_and_not_the_file(tmp_path):
    for name in (names := ["plain.csv", "unicode text.txt", "title.csv"]):
        (tmp_path / name).write_bytes(SAVED[name])
    assert len({fingerprint(tmp_path / name) for name in names}) == 1
    assert fingerprint(write_csv(tmp_path, TABLE[:-1])) != fingerprint(tmp_path / "plain.csv")
    first = fingerprint(write_workbook(tmp_path, points=TABLE))
    assert first == fingerprint(write_workbook(tmp_path, notes=[["Read me"]], renamed=[[], *TABLE]))


def test_repeated_and_missing_headers_lose_no_cell(tmp_path):
    [row] = load(write_csv(tmp_path, [["video", "question", "notes", "", "notes"], ["a.mp4", "Who?", "x", "y", "z"]]))
    assert row.columns == {"video": "a.mp4", "question": "Who?", "notes": "x", "column 4": "y", "notes (copy 2)": "z"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Clip;Frage\na.mp4;Wer?", "no header with a column `question`; line 1 has `Clip`, `Frage`.*columns:"),
        ("video,question,answer,answer\na.mp4,Who?,A,B", r"line 1: `answer` and `answer \(copy 2\)` could both"),
        ("video,Video,question\na.mp4,b.mp4,Who?", "`video` and `Video` could both"),
        ("video,question,A,B,D\na.mp4,Who?,1,2,3", "skip from `B` to `D`"),
        ('video,question\na.mp4,"Two\nlines"\nb.mp4,"Who?\nc.mp4,Why?', "line 4: a cell begins with a quote"),
        ("video;question;start_time\na.mp4;Who?;1.250\na.mp4;Why?;2,5", "line 2: the point in the time 1.250"),
        ("video,question\na.mp4,Who?\nQuestion,Video,Answer\nWhy?,a.mp4,No", "line 3: a second header"),
        ("video,question\n\n", "holds no rows"),
        ("video,question\na.mp4," + "x" * MAX_ROW_CHARACTERS, "line 2: a row may have at most"),
        ("video,question\na.mp4" + "," * 20_000, "at most 16,384 columns"),
    ],
    ids=lambda value: value[:30],
)
def test_a_csv_file_that_cannot_be_read_for_sure_is_refused(tmp_path, text, message):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(RefusedError, match=message):
        load(tmp_path / "rows.csv")


def test_a_csv_file_in_the_encoding_of_windows_is_told_how_to_be_saved(tmp_path):
    (tmp_path / "rows.csv").write_text("video;question\na.mp4;Wer schlägt auf?", "cp1252")
    with pytest.raises(RefusedError, match=r'line 2: not UTF-8 text; .* Excel calls "CSV UTF-8"'):
        load(tmp_path / "rows.csv")


def test_an_unquoted_comma_fails_its_row(tmp_path):
    (tmp_path / "rows.csv").write_text("video,question,answer\na.mp4,Who wins, and how?,Ana\na.mp4,Who?\n")
    slipped, short = load(tmp_path / "rows.csv")
    assert "more cells than the header" in slipped.problem
    assert (short.problem, short.ground_truth) == (None, "")


def test_an_extra_blank_cell_fails_its_row_unless_all_rows_have_it(tmp_path):
    (path := tmp_path / "rows.csv").write_text("video,question,answer\na.mp4,Who?,\na.mp4,Who wins, and how?,\n")
    assert [bool(row.problem) for row in load(path)] == [False, True]
    path.write_text("video,question,answer\na.mp4,Who?,Bo,\na.mp4,Why?,,\n")
    assert [row.problem for row in load(path)] == [None, None]


def test_a_workbook_with_a_title_merged_cells_and_times(tmp_path):
    def edit(sheet):
        sheet.merge_cells("A1:F1")
        sheet.merge_cells("B4:B6")
        sheet["C4"], sheet["C5"] = datetime.time(0, 0, 12, 500_000), datetime.timedelta(seconds=3605.125)
        sheet["C4"].number_format = "mm:ss.0"

    path = write_workbook(tmp_path, edit, notes=[["Read me"]], points=[["The final"], [], *TABLE])
    assert asked(load(path)) == ASKED


def test_cells_are_read_as_the_sheet_shows_them(tmp_path):
    def edit(sheet):
        for cell, form in {"C2": "0%", "D2": "0.0%", "E2": "0%", "F2": "000", "I2": "h:mm"}.items():
            sheet[cell].number_format = form

    header = ["video", "question", "A", "B", "answer", "id", "day", "sum", "Score", "won"]
    cells = [
        "a.mp4",
        "How many?",
        0.07,
        0.125,
        0.07,
        7,
        datetime.date(2024, 5, 1),
        0.1 + 0.2,
        datetime.time(15, 30),
        True,
    ]
    [row] = load(write_workbook(tmp_path, edit, points=[header, cells]))
    assert asked([row]) == [("How many?\n(A) 7%\n(B) 12.5%", "(A) 7%", "mcq", None, None)]
    assert list(row.columns.values())[5:] == ["007", "2024-05-01", 0.3, "15:30", "TRUE"]


@pytest.mark.parametrize(
    ("cell", "value", "form", "problem"),
    [
        ("D2", datetime.time(1, 30), "h:mm", "`end_time` is 1:30, which the sheet took for hours and minutes"),
        ("F2", datetime.date(2024, 6, 4), "d-mmm", "`A` was made a date"),
        ("D2", "=C2+5", "General", "`end_time` is a formula whose value was never saved"),
        ("I2", "#N/A", "General", "`answer` holds the spreadsheet's error #N/A"),
        ("J2", "=1+1", "General", None),
    ],
)
def test_a_doubtful_cell_fails_its_row_if_it_matters(tmp_path, cell, value, form, problem):
    def edit(sheet):
        sheet[cell], sheet[cell].number_format = value, form

    first, *others = asked(load(write_workbook(tmp_path, edit, points=TABLE)))
    assert others == ASKED[1:]
    assert first.startswith(problem) if problem else first == ASKED[0]


def test_saved_formulas_and_a_wrong_size(tmp_path):
    path = write_workbook(tmp_path, points=[HEADER, [*POINTS[0][:3], "=C2+7.5", *POINTS[0][4:]], *POINTS[1:]])
    edit_sheet_xml(path, b"</f><v />", b"</f><v>20</v>")
    edit_sheet_xml(path, b'<c r="I3"', b'<c r="H3" t="str"><f>""</f><v></v></c><c r="I3"')
    edit_sheet_xml(path, b'<dimension ref="A1:J4"', b'<dimension ref="A1:A1"')
    assert asked(load(path)) == ASKED


def test_every_visible_sheet_with_a_header_is_read(tmp_path):
    def hide(sheet):
        sheet.sheet_state = "hidden"

    misspelt = [["video", "qestion", "answer"], ["a.mp4", "Who?", "Bo"]]
    path = write_workbook(tmp_path, hide, first=TABLE[:3], typo=misspelt, second=[HEADER, POINTS[2]], old=TABLE)
    with collect_warnings() as warnings:
        rows = load(path)
    assert (asked(rows), [row.columns["sheet"] for row in rows]) == (ASKED, ["first", "first", "second"])
    assert ["sheet typo is left out" in str(warnings[0]), "sheet old is left out" in str(warnings[1])] == [True, True]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"<sheetData>", b"<sheetData>" + b" " * (17 << 20), "unzips to"),
        (b'<row r="4"', b'<row r="4000000000"', "at most 1,048,576 rows"),
        (b"</sheetData>", b"", "damaged or no xlsx"),
    ],
    ids=["bomb", "far row", "damaged"],
)
def test_a_bad_workbook_is_refused(tmp_path, old, new, message):
    edit_sheet_xml(path := write_workbook(tmp_path, points=TABLE), old, new)
    with pytest.raises(RefusedError, match=message):
        load(path)


@pytest.mark.parametrize(
    ("start", "message"), [(b"\xd0\xcf\x11\xe0", "old .xls"), (b"PK\x03\x04", "damaged"), (b"PAR1", "as parquet: ")]
)
def test_a_file_that_only_begins_well_is_refused(tmp_path, start, message):
    (tmp_path / "rows").write_bytes(start + b"x" * 100)
    with pytest.raises(RefusedError, match=message):
        load(tmp_path / "rows")


def test_parquet_of_several_row_groups_and_types(tmp_path):
    count = 300
    columns = {
        "video": ["a.mp4"] * count,
        "question": [f"Who\twins\n{number}?" for number in range(count)],
        "metadata": [{"shots": number, "by": ["é"]} for number in range(count)],
        "options": [["Ana", "Bo"]] * count,
        "start_time": pyarrow.array([12.3] * count, pyarrow.float32()),
        "end_time": [datetime.timedelta(seconds=90.5)] * count,
        "answer": ["Bo", None] * (count // 2),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet", row_group_size=200)
    rows = load(tmp_path / "rows.parquet")
    truths = ["(B) Bo", ""]
    assert asked(rows) == [
        (f"Who\twins\n{n}?\n(A) Ana\n(B) Bo", truths[n % 2], "mcq", 12.3, 90.5) for n in range(count)
    ]
    assert [row.fields["metadata"] for row in rows] == columns["metadata"]


def test_conversations_in_parquet_are_asked_as_in_jsonl(tmp_path):
    records = [hf_row("a.mp4", "Who?", id="x") | {"question": "Who?"}]
    [packed], [plain] = load(write_parquet(tmp_path / "p", records)), load(write_rows(tmp_path / "j", records))
    assert (packed.turns, packed.ground_truth, packed.columns) == (plain.turns, "(A) yes", None)


@pytest.mark.parametrize(("size", "rows", "message"), [(MAX_ROW_CHARACTERS, 1, "at most"), (1 << 20, 70, "unpacks to")])
def test_parquet_with_huge_cells_is_refused(tmp_path, size, rows, message):
    questions = pyarrow.DictionaryArray.from_arrays([0] * rows, ["x" * size])
    table = pyarrow.table({"question": questions})
    pyarrow.parquet.write_table(table, tmp_path / "rows", compression="zstd", dictionary_pagesize_limit=1 << 30)
    with pytest.raises(RefusedError, match=message):
        load(tmp_path / "rows")


def test_reading_csv_or_parquet_imports_no_library_for_tables(tmp_path):
    program = """import sys
from avlm.data.dataset import Data, Dataset, Preset
print([len(Dataset(Data(data_path=path, video_root="/"), Preset())) for path in sys.argv[1:]])
print(sys.modules.keys() & {"pyarrow", "openpyxl"})"""
    paths = write_csv(tmp_path, TABLE), write_parquet(tmp_path / "rows.parquet", RECORDS)
    assert subprocess.check_output([sys.executable, "-c", program, *paths], text=True) == "[3, 3]\nset()\n"
