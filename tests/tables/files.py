"""Tables for tests, and what a dataset makes of them."""

import csv
import io
import zipfile
from contextlib import closing

import openpyxl
import pyarrow.parquet

from tests.support.inputs import make_spec, open_dataset

HEADER = ["id", "video", "start_time", "end_time", "question", "A", "B", "C", "answer", "Set"]
POINTS = [
    ["p1", "match.mp4", 12.5, 20, "Who wins, and how?", "Ana", "Bo", "Nobody", "B", 1],
    ["p2", "match.mp4", 3605.125, 3620, 'Is it "in"?', "Yes", "No", None, "yes", 1],
    ["p3", "match.mp4", 4000, 4010, "Describe the café.", None, None, None, "Busy", 2],
]
ASKED = [
    ("Who wins, and how?\n(A) Ana\n(B) Bo\n(C) Nobody", "(B) Bo", "mcq", 12.5, 20),
    ('Is it "in"?\n(A) Yes\n(B) No', "(A) Yes", "mcq", 3605.125, 3620),
    ("Describe the café.", "Busy", "open_ended", 4000, 4010),
]


def load(path, **settings):
    with closing(open_dataset(make_spec(data_path=path, **settings))) as dataset:
        rows = [dataset.row(index) for index in range(len(dataset))]
        for group in dataset.groups:
            assert all(rows[index].problem or rows[index].media == group.media for index in group.indices)
        return rows


def fingerprint(path, **settings):
    with closing(open_dataset(make_spec(data_path=path, **settings))) as dataset:
        return dataset.fingerprints["data"]


def asked(rows):
    return [
        row.problem
        or (
            row.turns[-1].content(),
            row.ground_truth,
            row.fields["evaluation_type"],
            row.media[0].start,
            row.media[0].end,
        )
        for row in rows
    ]


def as_csv(lines, separator=",", **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows(lines)
    return text.getvalue()


def write_csv(folder, lines, name="rows.csv"):
    (folder / name).write_text(as_csv(lines), newline="")
    return folder / name


def write_workbook(folder, edit=lambda sheet: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, lines in sheets.items():
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append(line)
    edit(sheet)
    book.save(folder / "rows.xlsx")
    return folder / "rows.xlsx"


def edit_sheet_xml(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts["xl/worksheets/sheet1.xml"]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content.replace(old, new) if name.endswith("sheet1.xml") else content)


def write_parquet(path, records, **options):
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, **options)
    return path
